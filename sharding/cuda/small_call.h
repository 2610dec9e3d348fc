// Runs a small call as one launch, with no memory of its own. That takes pooled outputs, whose
// shards all lie on the home and write their own columns, no id maps, and a batch without inverse
// indices.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/sharding/cuda/gpu_batch.h"
#include "shardwright/sharding/store/gpu_ranks.h"

namespace shardwright {

// For one plan, whose caller is `home`. Its arguments must outlive it.
class SmallCalls {
 public:
  SmallCalls(const LookupPlan& plan, const GpuRank& home);

  bool can_take(const GpuBatch& batch, std::span<const MutableTensorView> matrices) const;

  // `batch` has been copied to the GPU, and need not have been scanned.
  void launch(const GpuBatch& batch, std::span<const MutableTensorView> matrices,
              cuda::ReloadGuard guard, cuda::Stream& stream) const;

 private:
  struct Lookup {
    const OutputLookup* output = nullptr;
    const ShardRoute* route = nullptr;
    Destination to;
    int32_t resident = 0;
    int32_t checked_output = cuda::kUnchecked;
  };

  std::vector<Lookup> lookups_;  // Empty if no call can be taken.
  const cuda::LookupTask* resident_tasks_ = nullptr;
};

}  // namespace shardwright
