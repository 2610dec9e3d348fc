#pragma once

#include "shardwright/core/executor.h"
#include "shardwright/sharding/lookup/shard_service.h"
#include "shardwright/sharding/store/version.h"

namespace shardwright {

// Its arguments must outlive it.
class CpuShardService final : public ShardService {
 public:
  CpuShardService(const Version& version, int rank, Executor& executor)
      : ShardService(*version.weights->map(), rank, version.id),
        weights_(*version.weights),
        executor_(executor) {}

 private:
  void check_offsets(std::span<const Job> jobs) const override;
  void look_up(std::span<const Job> jobs) const override;

  const ResidentWeights& weights_;
  Executor& executor_;
};

}  // namespace shardwright
