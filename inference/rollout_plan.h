// Plans for a server, which holds two versions of the model during a roll-out.

#pragma once

#include "shardwright/core/footprint.h"
#include "shardwright/inference/shard.h"

namespace shardwright {

// What one of two versions may take.
Topology with_half_the_memory(Topology topology);

// As choose_plan(). A plan that it makes takes half of each rank's memory, if any such plan exists.
ShardingPlan choose_rollout_plan(const Model& model, const ShardOptions& options);

// What a rank holds during a roll-out to tables of the same size.
int64_t rollout_bytes(const Footprint& footprint);

}  // namespace shardwright
