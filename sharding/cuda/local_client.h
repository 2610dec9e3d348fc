// Carries a call's routes to the other GPUs of this process, and their replies back. It uses copies
// and not loads across GPUs, so it works whether or not they can reach each other's memory.

#pragma once

#include <span>
#include <vector>

#include "shardwright/sharding/cuda/rank_messages.h"
#include "shardwright/sharding/store/gpu_ranks.h"

namespace shardwright {

// For one call. It must be destroyed before the home's scratch.
class LocalClient {
 public:
  LocalClient(GpuRanks& ranks, GpuRank& home_rank, cuda::Scratch& home)
      : ranks_(ranks), home_rank_(home_rank), home_(home) {}
  // Joins, if an error came first: the peers may still be using the home's scratch.
  ~LocalClient();
  LocalClient(const LocalClient&) = delete;
  LocalClient& operator=(const LocalClient&) = delete;

  // Queues everything on the peers' streams, and sets each route's `reply`.
  void start(std::span<GpuRoute> routes, const GpuBatch& batch);

  // Makes the home's stream wait for the replies.
  void join();

 private:
  void answer(const RankMessage& message);

  GpuRanks& ranks_;
  GpuRank& home_rank_;
  cuda::Scratch& home_;
  std::vector<GpuRank*> busy_;
};

}  // namespace shardwright
