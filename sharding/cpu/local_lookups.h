// Runs a schedule's lookups on this process's threads. Ids are read where the caller has them, and
// results are written straight to their columns of the output. A row-wise table whose shards are
// all at hand is summed in id order too, and gives exactly the unsharded result.

#pragma once

#include <cstdint>
#include <span>

#include "shardwright/core/executor.h"
#include "shardwright/sharding/cpu/work_partitioner.h"
#include "shardwright/sharding/lookup/bound_batch.h"
#include "shardwright/sharding/lookup/lookup_plan.h"

namespace shardwright {

// Serves one call at a time and is then reused, so that in steady state it allocates nothing.
class LocalLookups {
 public:
  explicit LocalLookups(const Schedule& schedule) : schedule_(&schedule) {}

  // `matrices` have the right sizes, and contiguous rows. Returns the number of ids out of range.
  int64_t run(const BoundBatch& batch, std::span<const MutableTensorView> matrices,
              Executor& executor);

 private:
  // Fills costs_, and returns how many tasks the batch is worth.
  int64_t count_tasks(const BoundBatch& batch, int threads);

  const Schedule* schedule_;
  WorkPartitioner costs_;
};

}  // namespace shardwright
