#include "shardwright/sharding/cpu/in_place_lookups.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "shardwright/sharding/cpu/lookup_pipeline.h"
#include "shardwright/sharding/cpu/upcoming_rows.h"

namespace shardwright {
namespace {

// Shared bags are expanded this many at a time, to keep their list on the stack.
constexpr int64_t kSharedBagsAtOnce = 4096;

// About one core's share of a server's last cache. A smaller output may still be there when the
// caller reads it.
constexpr int64_t kLeastStreamedBytes = int64_t{4} << 20;

}  // namespace

// One thread's part of a call.
class InPlaceLookups::Worker {
 public:
  Worker(std::span<const Lookup> lookups, const BoundBatch& batch,
         std::span<const MutableTensorView> matrices, Deadline deadline)
      : lookups_(lookups),
        batch_(batch),
        matrices_(matrices),
        source_{batch.batch().values, BagLengths(batch.batch()),
                batch.batch().weights.value_or(TensorView())},
        pipeline_(deadline) {}

  // Runs one of the lookups, for the part of its bags between two fractions.
  void run(const Lookup& lookup, double from, double to) {
    int64_t first = 0;
    int64_t bags = batch_.range_of(lookup.feature).bags;
    if (lookup.route->shares > 1) {
      first = lookup.route->first_bag_of(bags);
      bags = lookup.route->end_bag_of(bags) - first;
    }
    int64_t begin = first;
    int64_t end = first + bags;
    if (from > 0) begin = first + static_cast<int64_t>(from * static_cast<double>(bags));
    if (to < 1) end = first + static_cast<int64_t>(to * static_cast<double>(bags));
    if (!batch_.is_expanded(lookup.feature)) {
      if (begin < end) add(lookup, begin, end, nullptr);
      return;
    }
    for (; begin < end; begin += kSharedBagsAtOnce) {
      add_shared({lookup, begin, std::min(end, begin + kSharedBagsAtOnce)});
    }
  }

  // Returns the number of bad ids.
  int64_t finish() {
    pipeline_.flush();
    for (const SharedBags& bags : unexpanded_) expand(bags, find_homes(bags));
    return bad_ids_;
  }

 private:
  struct SharedBags {
    const Lookup& lookup;
    int64_t begin;
    int64_t end;
  };
  // For each of them, the first output row of the first sample that has it, or -1.
  using Homes = std::array<int64_t, kSharedBagsAtOnce>;

  // Queues the feature's bags [begin, end).
  void add(const Lookup& lookup, int64_t begin, int64_t end, const int64_t* out_rows) {
    const KeyRange& range = batch_.range_of(lookup.feature);
    const int64_t first_bag = range.first_bag + begin;
    const bool all_alike = range.ids == saturating_mul(range.bags, range.longest_bag);
    const auto count_ids = [&](int64_t from, int64_t to) {
      return all_alike ? (to - from) * range.longest_bag : source_.lengths.sum(from, to);
    };
    if (first_bag != next_bag_) next_id_ = range.first_id + count_ids(range.first_bag, first_bag);
    const int64_t first_id = next_id_;
    next_bag_ = range.first_bag + end;
    next_id_ =
        end == range.bags ? range.first_id + range.ids : first_id + count_ids(first_bag, next_bag_);

    const MutableTensorView& matrix = matrices_[lookup.matrix];
    if (&matrix != last_matrix_) {
      last_matrix_ = &matrix;
      stride_bytes_ = matrix.strides[0] * element_bytes(matrix.type);
      is_large_ = matrix.size_bytes() >= kLeastStreamedBytes;
    }
    const int64_t first_row = lookup.pooling == Pooling::kNone ? first_id - range.first_id : begin;
    std::span<const std::byte> upcoming;
    if (range.ids >= kLeastPrefetchingIds) upcoming = find_upcoming(lookup);
    const int64_t bad_ids =
        pipeline_.add({.source = &source_,
                       .mapper = lookup.mapper,
                       .store = lookup.store,
                       .pooling = lookup.pooling,
                       .uses_batch_weights = lookup.uses_batch_weights,
                       .counts_misses = lookup.counts_misses,
                       .position_weights = lookup.position_weights,
                       .first_bag = first_bag,
                       .bags = end - begin,
                       .first_id = first_id,
                       .ids = next_id_ - first_id,
                       .one_id_each = all_alike && range.longest_bag == 1,
                       .out_type = matrix.type,
                       .out = matrix.data + (out_rows == nullptr ? first_row : 0) * stride_bytes_ +
                              lookup.output_offset_bytes,
                       .out_stride_bytes = stride_bytes_,
                       .out_rows = out_rows,
                       .streams = out_rows == nullptr && is_large_,
                       .upcoming = upcoming});
    if (lookup.counts_bad_ids) bad_ids_ += bad_ids;
  }

  [[gnu::noinline]] std::span<const std::byte> find_upcoming(const Lookup& lookup) const {
    return upcoming_rows(&lookup - lookups_.data(), lookups_.size(), [&](size_t index) {
      const KeyRange& range = batch_.range_of(lookups_[index].feature);
      return LookupSize{lookups_[index].store, range.bags, range.ids};
    });
  }

  // Looks each bag up once, into the rows of the first sample that has it, and then copies those to
  // the other samples'. No buffer stands between the table and the output.
  void add_shared(const SharedBags& bags) {
    const Homes homes = find_homes(bags);
    add(bags.lookup, bags.begin, bags.end, homes.data());
    if (pipeline_.has_fetch()) return unexpanded_.push_back(bags);
    pipeline_.flush();
    expand(bags, homes);
  }

  Homes find_homes(const SharedBags& bags) const {
    Homes homes;
    std::fill_n(homes.begin(), bags.end - bags.begin, -1);
    for_each_use(bags.lookup, bags.begin, bags.end,
                 [&](int64_t bag, int64_t row, int64_t /*rows*/) {
                   if (homes[bag] < 0) homes[bag] = row;
                 });
    return homes;
  }

  void expand(const SharedBags& bags, const Homes& homes) const {
    const Lookup& lookup = bags.lookup;
    const MutableTensorView& matrix = matrices_[lookup.matrix];
    std::byte* const out = matrix.data + lookup.output_offset_bytes;
    const int64_t stride = matrix.strides[0] * element_bytes(matrix.type);
    const size_t bytes = lookup.output_bytes;
    for_each_use(lookup, bags.begin, bags.end, [&](int64_t bag, int64_t row, int64_t rows) {
      if (row == homes[bag]) return;
      for (int64_t i = 0; i < rows; ++i) {
        std::memcpy(out + (row + i) * stride, out + (homes[bag] + i) * stride, bytes);
      }
    });
  }

  // Calls use(bag - begin, first output row, rows) for each sample whose bag is in [begin, end).
  template <typename Use>
  void for_each_use(const Lookup& lookup, int64_t begin, int64_t end, const Use& use) const {
    const auto key = static_cast<int64_t>(batch_.key_of(lookup.feature));
    const TensorView bags = batch_.batch().inverse_indices->row(key);
    const int64_t first_bag = batch_.range_of(lookup.feature).first_bag;
    const bool pooled = lookup.pooling != Pooling::kNone;
    int64_t row = 0;
    for (int64_t sample = 0; sample < bags.rows(); ++sample) {
      const int64_t bag = index_at(bags, sample);
      const int64_t rows = pooled ? 1 : source_.lengths[first_bag + bag];
      if (bag >= begin && bag < end) use(bag - begin, row, rows);
      row += rows;
    }
  }

  const std::span<const Lookup> lookups_;
  const BoundBatch& batch_;
  const std::span<const MutableTensorView> matrices_;
  const JaggedIds source_;
  LookupPipeline pipeline_;
  std::vector<SharedBags> unexpanded_;  // Their rows may still be on their way.
  int64_t bad_ids_ = 0;
  // Where the last add() ended. The next often begins there, and then need not add lengths up.
  int64_t next_bag_ = 0;
  int64_t next_id_ = 0;
  // Likewise, the matrix that it wrote to.
  const MutableTensorView* last_matrix_ = nullptr;
  int64_t stride_bytes_ = 0;
  bool is_large_ = false;
};

InPlaceLookups::InPlaceLookups(const LookupPlan& plan, const ResidentWeights& weights) {
  const int64_t value_bytes = element_bytes(plan.layout->dtype);
  for (const OutputLookup& output : plan.outputs) {
    for (const Destination& to : output.destinations) {
      for (const ShardRoute& route : output.routes) {
        if (!route.is_in_place) continue;
        const ResidentTable& table = weights.tables()[route.key.table];
        const ShardStore& store = *table.stores[route.key.set];
        const ShardSet& set = route.set();
        may_wait_ |= store.may_wait();
        lookups_.push_back(
            {.route = &route,
             .mapper = table.mapper.get(),
             .store = &store,
             .feature = output.feature,
             .matrix = to.matrix,
             .output_offset_bytes = (to.column + set.column_offset) * value_bytes,
             .output_bytes = set.columns * value_bytes,
             .pooling = route.routing.pooling,
             .uses_batch_weights = route.routing.has_weights,
             .counts_bad_ids = &to == output.destinations.data() && set.column_offset == 0,
             .counts_misses = &to == output.destinations.data() && set.counts_misses,
             .position_weights = table.position_weights(output.table_feature),
             .id_cost_ns = id_cost_ns(store.shape()),
             .row_cost_ns = row_cost_ns(set.columns * value_bytes)});
      }
    }
  }
  // The disk then works while the other tables are pooled.
  std::ranges::stable_partition(lookups_, &ShardStore::may_wait, &Lookup::store);
}

int64_t InPlaceLookups::count_tasks(const BoundBatch& batch, int threads) {
  if (threads <= 1) return 1;
  costs_.clear();
  for (const Lookup& lookup : lookups_) {
    const KeyRange& range = batch.range_of(lookup.feature);
    const int64_t bags = batch.is_expanded(lookup.feature) ? batch.samples() : range.bags;
    const int64_t rows = lookup.pooling == Pooling::kNone ? std::max(range.ids, bags) : bags;
    const double cost = static_cast<double>(range.ids) * lookup.id_cost_ns +
                        static_cast<double>(rows) * lookup.row_cost_ns;
    costs_.add(cost / lookup.route->shares);
  }
  return costs_.count_tasks(threads, may_wait_);
}

int64_t InPlaceLookups::run(const BoundBatch& batch, std::span<const MutableTensorView> matrices,
                            Executor& executor) {
  const Deadline deadline = may_wait_ ? current_deadline() : Deadline::max();
  const int64_t tasks = count_tasks(batch, executor.concurrency());
  if (tasks == 1) {
    Worker worker(lookups_, batch, matrices, deadline);
    for (const Lookup& lookup : lookups_) worker.run(lookup, 0, 1);
    return worker.finish();
  }

  std::atomic<int64_t> bad_ids = 0;
  executor.parallel_for(tasks, [&](int64_t task) {
    Worker worker(lookups_, batch, matrices, deadline);
    costs_.for_each_part(
        task, tasks, [&](size_t i, double from, double to) { worker.run(lookups_[i], from, to); });
    bad_ids += worker.finish();
  });
  return bad_ids;
}

}  // namespace shardwright
