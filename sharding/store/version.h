// What a load or a reload makes: a plan, and this process's shards under it.

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardwright/sharding/store/resident_weights.h"
#include "shardwright/sharding/types/runtime_options.h"
#include "shardwright/sharding/types/version_id.h"

namespace shardwright {

struct Version {
  Topology topology;  // Completed, for this plan.
  Placement placement;
  std::shared_ptr<const ResidentWeights> weights;
  mutable VersionId id;  // Guarded, like the rows, by LiveWeights::weights_mutex().

  // In a group, for each rank: the most that one caller's message may take there in a round.
  std::vector<int64_t> quotas;
  // What the caches of the version before have given up for it. They get it back if this is
  // dropped.
  std::shared_ptr<const void> borrowed_memory;
  std::vector<double> withheld_shares;  // As in StoreOptions.

  ShardingPlan plan() const { return to_plan(weights->model(), topology, placement); }
};

struct LoadInputs {
  Model model;
  Topology topology;
  const ShardingPlan& plan;
  const WeightSource& source;
  const Version* serving = nullptr;  // For a reload: what stays in memory meanwhile.
};

// The first step of any load: completes the model in place, and validates the plan. A reload is
// refused if the plan is for another world size, or a rank's capacity cannot take both versions.
Version place_version(LoadInputs& inputs);

// For a process that holds every rank. `options` has an executor.
Version load_version(LoadInputs inputs, const RuntimeOptions& options);

}  // namespace shardwright
