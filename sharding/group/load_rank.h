// Loads one rank's shards, in step with the rest of its group.

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardwright/sharding/resident_weights.h"
#include "shardwright/sharding/sharded_model.h"

namespace shardwright {

struct LoadedRank {
  Topology topology;  // Completed.
  std::shared_ptr<const ResidentWeights> weights;
  uint64_t version = 0;  // Of model, plan and weights; the same on every rank.
  // For each rank, the most that one other rank's ids and their answers may take there in a round.
  std::vector<int64_t> quotas;
};

// Every rank calls it, and all return or all throw. Before any shard is read they agree that they
// have the same model, plan, options and weights. `options` has an executor.
LoadedRank load_rank(Model model, Topology topology, const ShardingPlan& plan,
                     const WeightSource& source, const RuntimeOptions& options);

}  // namespace shardwright
