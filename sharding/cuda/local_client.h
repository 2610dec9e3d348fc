// The client for the other GPUs of this process. It uses copies and not loads across GPUs, so it
// works whether or not they can reach each other's memory. It never makes the host wait.

#pragma once

#include <vector>

#include "shardwright/quant/cuda/scratch.h"
#include "shardwright/sharding/lookup/shard_client.h"
#include "shardwright/sharding/store/gpu_ranks.h"
#include "shardwright/sharding/store/version.h"

namespace shardwright {

// For one call, which runs on `scratch`'s stream. Its arguments must outlive it.
class LocalClient final : public ShardClient {
 public:
  LocalClient(const Version& version, GpuRank& home, cuda::Scratch& scratch)
      : version_(version), home_(home), scratch_(scratch) {}

  // Messages must lie in this memory (quant/cuda/peer_access.h). It lasts as long as the scratch.
  std::byte* allocate(int64_t bytes);

  int64_t room_bytes(int rank) const override {
    return version_.weights->gpus()->at(rank).buffer_bytes;
  }
  int64_t label_bytes() const override { return 0; }

 private:
  void start(const MicroBatch& batch) override;
  void finish() override;

  const Version& version_;
  GpuRank& home_;
  cuda::Scratch& scratch_;
  std::vector<GpuRank*> busy_;
};

}  // namespace shardwright
