// Seeded random models, plans and batches that draw on every feature, for property tests.

#pragma once

#include "shardwright/core/batch.h"
#include "shardwright/core/model.h"
#include "shardwright/core/plan.h"
#include "shardwright/core/random.h"
#include "shardwright/sharding/types/outputs.h"

namespace shardwright {

// Completed. Its features come from a small set, so tables and modules share them.
Model draw_model(Random& random);

// Valid, with any cuts and any order of shards and ranks.
ShardingPlan draw_plan(const Model& model, int world_size, Random& random);

// Lets about two in three of the plan's shards spill, behind the smallest cache or a larger one.
// Tied tables that lie together go on sharing their rows.
ShardingPlan with_spill(const Model& model, const ShardingPlan& plan, DeviceType device,
                        Random& random);

// In any of a batch's forms: either width, lengths or offsets, strided, with shared bags. It has
// shuffled and extra keys, empty bags and id -1.
Batch draw_batch(const Model& model, Random& random);

OutputSpec draw_outputs(const Model& model, Random& random);

}  // namespace shardwright
