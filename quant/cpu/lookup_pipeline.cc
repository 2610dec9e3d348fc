#include "shardwright/quant/cpu/lookup_pipeline.h"

#include <algorithm>

#include "shardwright/core/limits.h"

namespace shardwright {
namespace {

constexpr int64_t kWidestRowBytes = row_bytes(DataType::kFp32, kMaxEmbeddingDim);

// What a pruned or bad id reads. It is never written; not being const keeps it out of the binary.
alignas(64) std::byte zero_row[kWidestRowBytes + kRowOverreadBytes];

// Writes the address of each id's row, which `locate` finds, or gives as null if it was pruned.
// Returns the number of bad ids.
template <typename Id, typename Locate>
int64_t resolve_with(const TensorView& ids, int64_t id_count, const std::byte** rows,
                     float* weights, const Locate& locate) {
  const Id* next = ids.as<Id>();
  const int64_t step = ids.strides[0];
  const int64_t count = ids.rows();
  int64_t bad_ids = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = next[i * step];
    const bool valid = static_cast<uint64_t>(id) < static_cast<uint64_t>(id_count);
    if (!valid || !locate(id, rows[i])) [[unlikely]] {
      bad_ids += !valid && id != kPrunedId ? 1 : 0;
      rows[i] = zero_row;
      weights[i] = 0;  // Or an infinite weight would turn "nothing" into NaN.
    }
  }
  return bad_ids;
}

template <typename Id>
int64_t resolve(const ResidentColumns& table, const TensorView& ids, const std::byte** rows,
                float* weights) {
  const std::span<const RowSegment> segments = table.segments;
  const int64_t stride = table.row_stride_bytes;
  const auto in_one_shard = [base = segments[0].rows, stride](int64_t row, const std::byte*& at) {
    at = base + row * stride;
    return true;
  };
  const auto in_any_shard = [segments, stride](int64_t row, const std::byte*& at) {
    const RowSegment& segment = find_segment(segments, row);
    if (segment.rows == nullptr) return false;
    at = segment.rows + (row - segment.first_row) * stride;
    return true;
  };
  const auto remapped = [&](int64_t id, const std::byte*& at) {
    const int64_t row = index_at(*table.remapping, id);
    return row != kPrunedId && in_any_shard(row, at);
  };
  if (table.remapping) return resolve_with<Id>(ids, table.id_count, rows, weights, remapped);
  if (segments.size() > 1)
    return resolve_with<Id>(ids, table.id_count, rows, weights, in_any_shard);
  return resolve_with<Id>(ids, table.id_count, rows, weights, in_one_shard);
}

// Where row `position` of a bag goes. `next_row` is its row if the lookup has no out_rows.
std::byte* output_of(const BagLookup& lookup, int64_t bag, int64_t position, int64_t next_row) {
  if (lookup.out_rows == nullptr) return lookup.out + next_row * lookup.out_stride_bytes;
  const int64_t first_row = lookup.out_rows[bag];
  return first_row < 0 ? nullptr : lookup.out + (first_row + position) * lookup.out_stride_bytes;
}

float divisor_of(Pooling pooling, int64_t length) {
  return pooling == Pooling::kMean ? static_cast<float>(length) : 1.0F;
}

}  // namespace

// NOLINTNEXTLINE(clang-analyzer-optin.cplusplus.UninitializedObject): the window is filled as used.
LookupPipeline::LookupPipeline(const Batch& batch, ScalarType output_type)
    : batch_(batch), lengths_(batch), output_type_(output_type) {}

int64_t LookupPipeline::add(const BagLookup& lookup) {
  const bool pooled = lookup.pooling != Pooling::kNone;
  int64_t bad_ids = 0;
  for (Cursor cursor; pooled ? cursor.bag < lookup.bags : cursor.id < lookup.ids;) {
    const Cursor start = cursor;
    const int first_slot = bag_count_;
    const int ids = pooled ? queue_pooled(lookup, cursor) : queue_sequence(lookup, cursor);
    if (bag_count_ > first_slot) {
      bad_ids += close_run(lookup, start, first_slot, ids);
      if (run_count_ == kWindowRuns) flush();
    } else if (run_count_ > 0) {
      flush();
    } else {  // Not even an empty window holds the next bag.
      const int64_t length = lengths_[lookup.first_bag + cursor.bag];
      bad_ids += pool_long_bag(lookup, cursor, length);
      cursor = {cursor.bag + 1, cursor.id + length};
    }
  }
  return bad_ids;
}

void LookupPipeline::flush() {
  if (run_count_ == 0) return;
  std::fill_n(&rows_[row_count_], kRowLookahead, zero_row);
  std::fill_n(&bags_[bag_count_], kBagLookahead, bags_[bag_count_ - 1]);
  pool_rows(std::span(runs_).first(run_count_));
  row_count_ = bag_count_ = run_count_ = 0;
}

int LookupPipeline::queue_pooled(const BagLookup& shared_lookup, Cursor& cursor) {
  return lengths_.visit([&](const auto& length_of) {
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
           cursor.position == lengths_[lookup.first_bag + cursor.bag]) {
      cursor = {cursor.bag + 1, cursor.id};
    }
    bags_[bag_count_++] = {output_of(lookup, cursor.bag, cursor.position, cursor.id),
                           row_count_ + i + 1, 1.0F};
  }
  return ids;
}

int64_t LookupPipeline::pool_long_bag(const BagLookup& lookup, const Cursor& cursor,
                                      int64_t length) {
  int64_t bad_ids = 0;
  for (int64_t column = 0; column < lookup.table->columns; column += PartialBag::kColumns) {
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
    }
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
    copy_elements(batch_.weights->slice_rows(first_id, ids),
                  MutableTensorView::vector(reinterpret_cast<std::byte*>(weights),
                                            ScalarType::kFloat32, ids));
  }
  runs_[run_count_++] = {
      .rows = rows_.data(),
      .weights = by_position || lookup.uses_batch_weights ? weights_.data() : nullptr,
      .bags = &bags_[first_slot],
      .first_row = first_row,
      .bag_count = bag_count_ - first_slot,
      .type = lookup.table->type,
      .output_type = output_type_,
      .column_begin = 0,
      .column_end = static_cast<int32_t>(lookup.table->columns),
      .partial = nullptr};
  row_count_ += ids;

  const TensorView values = batch_.values.slice_rows(first_id, ids);
  return values.type == ScalarType::kInt64
             ? resolve<int64_t>(*lookup.table, values, &rows_[first_row], weights)
             : resolve<int32_t>(*lookup.table, values, &rows_[first_row], weights);
}

}  // namespace shardwright
