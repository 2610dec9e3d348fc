// The one way from weights to a sharded, quantized model. Every API wraps it.
//
//   auto [model, plan] = shard_quant_model("dlrm.safetensors", {.topology = {.world_size = 4}});
//   Outputs outputs = model.forward(make_batch({{"movie", {{3}, {4}}}}));

#pragma once

#include <filesystem>
#include <optional>

#include "shardwright/core/model.h"
#include "shardwright/core/plan.h"
#include "shardwright/core/topology.h"
#include "shardwright/core/weight_source.h"
#include "shardwright/planner/planner_options.h"
#include "shardwright/sharding/sharded_model.h"

namespace shardwright {

struct ShardOptions {
  Topology topology;
  std::optional<ShardingPlan> sharding_plan;  // Unset: the planner proposes one.
  PlannerOptions planner;
  RuntimeOptions runtime;
};

struct ShardResult {
  ShardedModel model;
  ShardingPlan plan;  // With every shard stated.
};

// `options` with the open_checkpoint that reads safetensors, and with the planner as find_plan,
// unless they have their own.
RuntimeOptions with_checkpoint_reader(RuntimeOptions options);

// The plan that shard_quant_model() would apply, validated and with every shard stated. Throws
// ErrorKind::kNoPlan, with the cause and remedies, if none fits.
ShardingPlan choose_plan(const Model& model, const ShardOptions& options);

// Plans unless a plan is supplied, and loads the shards, quantizing float tables on the way.
// With options.runtime.group every rank calls it, and all return or all throw. If the group has a
// source rank, the others do not open their `checkpoint`, and may pass no_weights().
ShardResult shard_quant_model(const Model& model, const WeightSource& weights,
                              const ShardOptions& options = {});

// From a safetensors checkpoint, which `model` must not contradict.
ShardResult shard_quant_model(const Model& model, const std::filesystem::path& checkpoint,
                              const ShardOptions& options = {});

// From a checkpoint that describes itself, as quantize_checkpoint() writes them.
ShardResult shard_quant_model(const std::filesystem::path& checkpoint,
                              const ShardOptions& options = {});

}  // namespace shardwright
