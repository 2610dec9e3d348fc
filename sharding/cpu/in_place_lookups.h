// Runs a plan's in-place routes on this process's threads. Ids are read where the caller has them,
// and results are written straight to their columns of the output.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/core/executor.h"
#include "shardwright/sharding/cpu/work_partitioner.h"
#include "shardwright/sharding/lookup/bound_batch.h"
#include "shardwright/sharding/store/resident_weights.h"

namespace shardwright {

// Serves one call at a time and is then reused, so that in steady state it allocates nothing. Its
// arguments must outlive it.
class InPlaceLookups {
 public:
  InPlaceLookups(const LookupPlan& plan, const ResidentWeights& weights);

  // `matrices` have the right sizes, and contiguous rows. Returns the number of bad ids.
  int64_t run(const BoundBatch& batch, std::span<const MutableTensorView> matrices,
              Executor& executor);

 private:
  // One route for one destination, with all that a call needs side by side.
  struct Lookup {
    const ShardRoute* route = nullptr;
    const IdMapper* mapper = nullptr;
    const ShardStore* store = nullptr;
    size_t feature = 0;
    size_t matrix = 0;
    int64_t output_offset_bytes = 0;  // Within a row of the matrix.
    int64_t output_bytes = 0;
    Pooling pooling = Pooling::kSum;
    bool uses_batch_weights = false;
    bool counts_bad_ids = false;  // False if another lookup reads the same ids for the same table.
    bool counts_misses = false;
    std::span<const float> position_weights;
    double id_cost_ns = 0;
    double row_cost_ns = 0;
  };
  class Worker;

  // Fills costs_, and returns how many tasks the batch is worth.
  int64_t count_tasks(const BoundBatch& batch, int threads);

  std::vector<Lookup> lookups_;
  bool may_wait_ = false;
  WorkPartitioner costs_;
};

}  // namespace shardwright
