#include "shardwright/sharding/cpu/cpu_shard_service.h"

#include <algorithm>
#include <vector>

#include "shardwright/sharding/cpu/lookup_pipeline.h"
#include "shardwright/sharding/cpu/upcoming_rows.h"
#include "shardwright/sharding/cpu/work_partitioner.h"

namespace shardwright {
namespace {

bool has_no_empty_bag(std::span<const int64_t> offsets) {
  return std::ranges::adjacent_find(offsets) == offsets.end();
}

}  // namespace

void CpuShardService::check_offsets(std::span<const Job> jobs) const {
  for (const Job& job : jobs) {
    if (!job.has_unchecked_offsets()) continue;
    const std::span<const int64_t> offsets(job.offsets(), job.bags + 1);
    require_well_formed(
        offsets.front() == 0 && offsets.back() == job.ids && std::ranges::is_sorted(offsets),
        job.request->sender);
    const int64_t positions =
        weights_.tables()[job.key.table].table.config->position_weight_count(job.key.feature);
    for (int64_t bag = 0; positions > 0 && bag < job.bags; ++bag) {
      require_well_formed(offsets[bag + 1] - offsets[bag] <= positions, job.request->sender);
    }
  }
}

void CpuShardService::look_up(std::span<const Job> jobs) const {
  WorkPartitioner costs;
  bool may_wait = false;
  Deadline deadline = current_deadline();
  for (const Job& job : jobs) {
    const ResidentTable& table = weights_.tables()[job.key.table];
    const ShardStore& store = *table.stores[job.key.set];
    may_wait |= store.may_wait();
    deadline = std::min(deadline, job.request->deadline);
    costs.add(static_cast<double>(job.ids) * id_cost_ns(store.shape()) +
              static_cast<double>(job.routing.response_rows(job.bags, job.ids)) *
                  row_cost_ns(job.routing.response_row_bytes()));
  }
  const auto size_of = [&](size_t index) {
    const Job& job = jobs[index];
    return LookupSize{weights_.tables()[job.key.table].stores[job.key.set].get(),
                      job.routing.response_rows(job.bags, job.ids), job.ids};
  };
  const int64_t tasks = costs.count_tasks(executor_.concurrency(), may_wait);
  executor_.parallel_for(tasks, [&](int64_t task) {
    LookupPipeline pipeline(deadline);
    costs.for_each_part(task, tasks, [&](size_t index, double from, double to) {
      const Job& job = jobs[index];
      const ShardRouting& routing = job.routing;
      const ResidentTable& table = weights_.tables()[job.key.table];
      const auto rows = static_cast<double>(routing.response_rows(job.bags, job.ids));
      const auto begin = static_cast<int64_t>(from * rows);
      const auto end = static_cast<int64_t>(to * rows);
      // In a sequence, each id is a bag of its own.
      const auto first_id_of = [&](int64_t row) {
        return routing.is_sequence() ? row : job.offsets()[row];
      };
      const JaggedIds source{
          job.id_vector(),
          BagLengths(TensorView::vector(job.arrays, ScalarType::kInt64, job.bags + 1)),
          job.weight_vector()};
      pipeline.add({.source = &source,
                    .mapper = table.mapper.get(),
                    .store = table.stores[job.key.set].get(),
                    .pooling = routing.pooling,
                    .uses_batch_weights = routing.has_weights,
                    .counts_misses = job.counts_misses,
                    .position_weights = table.position_weights(job.key.feature),
                    .first_bag = begin,
                    .bags = end - begin,
                    .first_id = first_id_of(begin),
                    .ids = first_id_of(end) - first_id_of(begin),
                    .one_id_each = !routing.is_sequence() && job.ids == job.bags &&
                                   has_no_empty_bag(std::span(job.offsets(), job.bags + 1)),
                    .out_type = routing.response_type,
                    .out = job.response + begin * routing.response_row_bytes(),
                    .out_stride_bytes = routing.response_row_bytes(),
                    .upcoming = upcoming_rows(index, jobs.size(), size_of)});
    });
    pipeline.flush();
  });
}

}  // namespace shardwright
