#pragma once

#include "shardwright/sharding/lookup/shard_service.h"
#include "shardwright/sharding/store/gpu_ranks.h"
#include "shardwright/sharding/store/version.h"

namespace shardwright {

// The version must outlive it. A bag that is longer than its position weights is not refused here:
// the kernels stay inside their arrays, and the caller reports it.
class GpuShardService final : public ShardService {
 public:
  GpuShardService(const Version& version, int rank)
      : ShardService(*version.weights->map(), rank, version.id),
        rank_(version.weights->gpus()->at(rank)) {}

 private:
  // Waits for the stream, if there are any to check.
  void check_offsets(std::span<const Job> jobs) const override;
  void look_up(std::span<const Job> jobs) const override;

  GpuRank& rank_;
};

}  // namespace shardwright
