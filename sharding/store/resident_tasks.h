// The part of each of a rank's lookups that no call changes, kept on its GPU. It belongs to the
// version, and not to a selection of outputs, so it lasts as long as the shards that it points to.

#pragma once

#include <cstdint>
#include <map>
#include <tuple>

#include "shardwright/quant/cuda/gpu.h"
#include "shardwright/sharding/cuda/gpu_schedule.h"

namespace shardwright {

class ResidentTasks {
 public:
  // Waits for `stream`, which is of the rank's GPU.
  ResidentTasks(const ResidentWeights& weights, int rank, cuda::Stream& stream);

  const cuda::LookupTask* on_gpu() const {
    return reinterpret_cast<const cuda::LookupTask*>(memory_.get());
  }
  int32_t index_of(const ShardKey& key) const {
    return indices_.at({key.table, key.feature, key.shard});
  }

 private:
  std::map<std::tuple<int32_t, int32_t, int32_t>, int32_t> indices_;
  Memory memory_;
};

}  // namespace shardwright
