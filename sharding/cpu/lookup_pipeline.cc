#include "shardwright/sharding/cpu/lookup_pipeline.h"

#include <algorithm>

#include "shardwright/quant/cpu/row_addresses.h"
#include "shardwright/sharding/cpu/upcoming_rows.h"

namespace shardwright {
namespace {

// For large tables. A prefetch that misses the TLB stalls the instructions behind it, so in the
// kernel's long loop few page walks overlap. In a tight loop of its own many do. On the grid of
// docs/performance.md, that saves about 12%; smaller tables gain nothing.
void prefetch_together(std::span<const std::byte* const> rows, int64_t row_bytes) {
  const int64_t last = std::min(row_bytes, 3 * kCacheLineBytes) - 1;
  const int64_t second = std::min(last, kCacheLineBytes);
#pragma GCC unroll 4
  for (const std::byte* row : rows) {
    __builtin_prefetch(row, 0, 2);
    __builtin_prefetch(row + second, 0, 2);
    __builtin_prefetch(row + last, 0, 2);
  }
}

// Where row `position` of a bag goes. `next_row` is its row if the lookup has no out_rows.
std::byte* output_of(const BagLookup& lookup, int64_t bag, int64_t position, int64_t next_row) {
  if (lookup.out_rows == nullptr) return lookup.out + next_row * lookup.out_stride_bytes;
  const int64_t first_row = lookup.out_rows[bag];
  return first_row < 0 ? nullptr : lookup.out + (first_row + position) * lookup.out_stride_bytes;
}

Streaming streaming_of(const BagLookup& lookup) {
  if (!lookup.streams || lookup.out_type != ScalarType::kFloat32) return Streaming::kNone;
  const uintptr_t bits = reinterpret_cast<uintptr_t>(lookup.out) | lookup.out_stride_bytes;
  if (bits % kCacheLineBytes == 0) return Streaming::kCacheLines;
  return bits % kQuadBytes == 0 ? Streaming::kQuads : Streaming::kNone;
}

// `count` ids from `first`, spread over so many bags. They may be the next lookup's.
Prefetch spread_ids(const TensorView& ids, int64_t first, int64_t count, int64_t bags) {
  if (count < kLeastPrefetchingIds || first >= ids.rows() || !ids.is_contiguous()) return {};
  return {reinterpret_cast<uintptr_t>(ids.at(first)),
          ceil_div(count * element_bytes(ids.type), bags)};
}

// The lookup's upcoming table spread over its ids, from the `first_id` of them.
Prefetch spread_table(const BagLookup& lookup, int64_t first_id) {
  if (lookup.upcoming.empty() || lookup.ids == 0) return {};
  const int64_t step = std::min(ceil_div(std::ssize(lookup.upcoming), lookup.ids), kCacheLineBytes);
  return {reinterpret_cast<uintptr_t>(lookup.upcoming.data()) + first_id * step, step};
}

float divisor_of(Pooling pooling, int64_t length) {
  return pooling == Pooling::kMean ? static_cast<float>(length) : 1.0F;
}

}  // namespace

// NOLINTNEXTLINE(clang-analyzer-optin.cplusplus.UninitializedObject): the window is filled as used.
LookupPipeline::LookupPipeline(Deadline deadline) : deadline_(deadline) {}

int64_t LookupPipeline::add(const BagLookup& lookup) {
  const bool pooled = lookup.pooling != Pooling::kNone;
  if ((lookup.one_id_each || !pooled) && lookup.out_rows == nullptr && !lookup.uses_batch_weights &&
      lookup.position_weights.empty()) {
    return add_single_rows(lookup);
  }
  int64_t bad_ids = 0;
  for (Cursor cursor; pooled ? cursor.bag < lookup.bags : cursor.id < lookup.ids;) {
    const Cursor start = cursor;
    const int first_slot = bag_count_;
    const int ids = pooled ? queue_pooled(lookup, cursor) : queue_sequence(lookup, cursor);
    if (bag_count_ > first_slot) {
      bad_ids += close_run(lookup, start, first_slot, ids);
      if (run_count_ == kWindowRuns) close_window();
    } else if (run_count_ > 0) {
      close_window();
    } else {  // Not even an empty window holds the next bag.
      const int64_t length = lookup.source->lengths[lookup.first_bag + cursor.bag];
      bad_ids += pool_long_bag(lookup, cursor, length);
      cursor = {cursor.bag + 1, cursor.id + length};
    }
  }
  return bad_ids;
}

void LookupPipeline::flush() {
  close_window();
  if (waiting_) waiting_->pool_all();
}

void LookupPipeline::close_window() {
  if (run_count_ == 0) return;
  std::fill_n(&rows_[row_count_], kRowLookahead, zero_row());
  if (bag_count_ > 0) std::fill_n(&bags_[bag_count_], kBagLookahead, bags_[bag_count_ - 1]);
  const std::span runs = std::span(runs_).first(run_count_);
  if (waiting_) {
    waiting_->add({runs, std::span(rows_).first(row_count_ + kRowLookahead),
                   std::span(weights_).first(row_count_),
                   std::span(bags_).first(bag_count_ > 0 ? bag_count_ + kBagLookahead : 0)});
  } else {
    pool_rows(runs);
  }
  row_count_ = bag_count_ = run_count_ = 0;
}

int LookupPipeline::queue_pooled(const BagLookup& shared_lookup, Cursor& cursor) {
  return shared_lookup.source->lengths.visit([&](const auto& length_of) {
    const BagLookup lookup = shared_lookup;  // A copy, so that its fields stay in registers.
    const int64_t last = std::min(lookup.bags, cursor.bag + kWindowBags - bag_count_);
    BagSlot* slot = &bags_[bag_count_];
    int64_t end = row_count_;
    int64_t bag = cursor.bag;
    for (; bag < last; ++bag) {
      const int64_t length = length_of(lookup.first_bag + bag);
      if (end + length > kWindowRows) break;
      end += length;
      *slot++ = {output_of(lookup, bag, 0, bag), static_cast<int32_t>(end),
                 divisor_of(lookup.pooling, length)};
    }
    bag_count_ += static_cast<int>(bag - cursor.bag);
    cursor = {bag, cursor.id + end - row_count_};
    return static_cast<int>(end - row_count_);
  });
}

// Each id is a bag of its own to the kernel.
int LookupPipeline::queue_sequence(const BagLookup& lookup, Cursor& cursor) {
  const int room = std::min(kWindowRows - row_count_, kWindowBags - bag_count_);
  const auto ids = static_cast<int>(std::min<int64_t>(room, lookup.ids - cursor.id));
  for (int i = 0; i < ids; ++i, ++cursor.id, ++cursor.position) {
    while (lookup.out_rows != nullptr &&
           cursor.position == lookup.source->lengths[lookup.first_bag + cursor.bag]) {
      cursor = {cursor.bag + 1, cursor.id};
    }
    bags_[bag_count_++] = {output_of(lookup, cursor.bag, cursor.position, cursor.id),
                           row_count_ + i + 1, 1.0F};
  }
  return ids;
}

int64_t LookupPipeline::add_single_rows(const BagLookup& lookup) {
  int64_t bad_ids = 0;
  for (int64_t done = 0; done < lookup.ids;) {
    if (row_count_ == kWindowRows) close_window();
    const auto ids =
        static_cast<int>(std::min<int64_t>(kWindowRows - row_count_, lookup.ids - done));
    bad_ids += open_run(lookup, lookup.first_id + done, ids);
    BagRun& run = runs_[run_count_ - 1];
    run.out = lookup.out + done * lookup.out_stride_bytes;
    run.bag_count = ids;
    done += ids;
    if (run_count_ == kWindowRuns) close_window();
  }
  return bad_ids;
}

int64_t LookupPipeline::pool_long_bag(BagLookup lookup, const Cursor& cursor, int64_t length) {
  int64_t bad_ids = 0;
  for (int64_t column = 0; column < lookup.store->shape().columns; column += PartialBag::kColumns) {
    PartialBag partial{};
    bad_ids = 0;  // Each pass meets the same ones.
    for (int64_t position = 0; position < length; position += kWindowRows) {
      const auto ids = static_cast<int>(std::min<int64_t>(kWindowRows, length - position));
      const bool last = position + ids == length;
      bags_[bag_count_++] = {last ? output_of(lookup, cursor.bag, 0, cursor.bag) : nullptr, ids,
                             divisor_of(lookup.pooling, length)};
      bad_ids += close_run(lookup, {cursor.bag, cursor.id + position, position}, 0, ids);
      BagRun& run = runs_[0];
      run.column_begin = static_cast<int32_t>(column);
      run.column_end = std::min(run.column_end, run.column_begin + int32_t{PartialBag::kColumns});
      run.partial = &partial;
      flush();
      run.partial = nullptr;
    }
    lookup.counts_misses = false;
  }
  return bad_ids;
}

int64_t LookupPipeline::close_run(const BagLookup& lookup, const Cursor& start, int first_slot,
                                  int ids) {
  const int first_row = row_count_;
  const int64_t first_id = lookup.first_id + start.id;
  float* weights = weights_.data() + first_row;
  const bool by_position = !lookup.position_weights.empty();
  if (by_position) {
    float* next = weights;
    for (int slot = first_slot; slot < bag_count_; ++slot) {
      next = std::copy_n(lookup.position_weights.data() + start.position,
                         weights_.data() + bags_[slot].end - next, next);
    }
  } else if (lookup.uses_batch_weights) {
    copy_elements(lookup.source->weights.slice_rows(first_id, ids),
                  MutableTensorView::vector(reinterpret_cast<std::byte*>(weights),
                                            ScalarType::kFloat32, ids));
  }
  const int64_t bad_ids = open_run(lookup, first_id, ids);
  BagRun& run = runs_[run_count_ - 1];
  run.weights = by_position || lookup.uses_batch_weights ? weights_.data() : nullptr;
  run.bags = &bags_[first_slot];
  run.bag_count = bag_count_ - first_slot;
  run.next_table = spread_table(lookup, start.id);
  run.next_ids = spread_ids(lookup.source->ids, first_id + kWindowRows, ids, run.bag_count);
  return bad_ids;
}

int64_t LookupPipeline::open_run(const BagLookup& lookup, int64_t first_id, int ids) {
  const ShardStore& store = *lookup.store;
  const StoredShape& table = store.shape();
  const int first_row = row_count_;
  row_count_ += ids;
  // Field by field. Clearing it whole takes a string instruction, which is slow to start.
  BagRun& run = runs_[run_count_++];
  run.rows = rows_.data();
  run.weights = nullptr;
  run.bags = nullptr;
  run.out = nullptr;
  run.out_stride_bytes = lookup.out_stride_bytes;
  run.first_row = first_row;
  run.end_row = row_count_;
  run.type = table.type;
  run.output_type = lookup.out_type;
  run.column_begin = 0;
  run.column_end = static_cast<int32_t>(table.columns);
  run.streaming = streaming_of(lookup);
  run.partial = nullptr;
  run.next_table = run.next_ids = {};
  TensorView rows = lookup.source->ids.slice_rows(first_id, ids);
  if (!lookup.mapper->is_identity()) {
    rows = lookup.mapper->map(rows, mapped_ids_, lookup.counts_misses);
  }
  if (!store.is_resident() && !waiting_) waiting_.emplace(deadline_);
  const int64_t bad_ids = store.find_rows(rows, &rows_[first_row], weights_.data() + first_row,
                                          waiting_ ? &waiting_->fetch() : nullptr);
  // The kernel starts by prefetching a window's first rows together.
  if (row_count_ > kRowLookahead &&
      saturating_mul(table.rows, table.row_stride_bytes) > kLargeTableBytes) {
    prefetch_together(std::span(rows_).subspan(first_row, ids), table.row_stride_bytes);
  }
  return bad_ids;
}

}  // namespace shardwright
