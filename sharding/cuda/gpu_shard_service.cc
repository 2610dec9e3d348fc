#include "shardwright/sharding/cuda/gpu_shard_service.h"

#include <algorithm>
#include <vector>

#include "shardwright/quant/cuda/lookups.h"
#include "shardwright/quant/cuda/transfer.h"

namespace shardwright {

void GpuShardService::check_offsets(std::span<const Job> jobs) const {
  if (std::ranges::none_of(jobs, &Job::has_unchecked_offsets)) return;
  const ShardRequest* const first = jobs.front().request;
  const int64_t requests = jobs.back().request - first + 1;
  cuda::Scratch scratch(*rank_.stream);
  cuda::Faults* const faults = scratch.upload(std::vector<cuda::Faults>(requests));
  cuda::TaskList<cuda::CheckOffsetsTask> tasks;
  for (const Job& job : jobs) {
    if (!job.has_unchecked_offsets()) continue;
    tasks.add({job.offsets(), job.bags, job.ids, faults + (job.request - first)});
  }
  rank_.stream->launch(cuda::CheckOffsetsKernel{tasks.upload(scratch)});
  const std::vector<cuda::Faults> found = cuda::download(faults, requests, *rank_.stream);
  for (int64_t r = 0; r < requests; ++r)
    require_well_formed(found[r].malformed == 0, first[r].sender);
}

void GpuShardService::look_up(std::span<const Job> jobs) const {
  cuda::Scratch scratch(*rank_.stream);
  cuda::TaskList<cuda::MapIdsTask> mappings;
  cuda::Lookups lookups(rank_.tasks->caches());
  for (const Job& job : jobs) {
    cuda::LookupTask task = rank_.tasks->at(job.key);
    task.ids = cuda::Indices::of(job.id_vector());
    if (const IdIndex& index = rank_.tasks->id_index(job.key); index.header != nullptr) {
      auto* const rows = scratch.array<int64_t>(job.ids);
      mappings.add({.index = index,
                    .ids = task.ids,
                    .bags = job.ids,
                    .rows = rows,
                    .thread_count = job.ids,
                    .counts_misses = job.counts_misses});
      task.ids = cuda::Indices::of(rows);
    }
    if (!job.routing.is_sequence()) task.offsets = job.offsets();
    if (job.routing.has_weights) task.weights = cuda::Floats::of(job.weight_vector());
    task.bags = task.rows = job.routing.response_rows(job.bags, job.ids);
    task.out = cuda::Matrix::of(job.response_matrix());
    lookups.add(task, static_cast<double>(job.ids) / static_cast<double>(task.bags));
  }
  rank_.stream->launch(cuda::MapIdsKernel{mappings.upload(scratch)});
  lookups.launch(scratch);
}

}  // namespace shardwright
