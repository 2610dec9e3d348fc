#include "shardwright/inference/shard.h"

#include "shardwright/core/error.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/checkpoint.h"
#include "shardwright/planner/planner.h"

namespace shardwright {

ShardingPlan choose_plan(const Model& model, const ShardOptions& options) {
  const Model completed = complete_model(model);
  if (const std::optional<ShardingPlan>& supplied = options.sharding_plan) {
    const Topology topology = topology_for_plan(options.topology, *supplied);
    ShardingPlan plan = to_plan(completed, topology, place_plan(completed, topology, *supplied));
    plan.estimate = supplied->estimate;
    return plan;
  }
  const std::optional<ShardingPlan>& pinned = options.planner.pinned;
  PlanResult result = plan_model(
      completed,
      pinned ? topology_for_plan(options.topology, *pinned) : complete_topology(options.topology),
      options.planner);
  if (!result.plan) fail(ErrorKind::kNoPlan, "{}", describe_no_plan(result));
  return *std::move(result.plan);
}

ShardResult shard_quant_model(const Model& model, const WeightSource& weights,
                              const ShardOptions& options) {
  ShardingPlan plan = choose_plan(model, options);
  ShardedModel sharded =
      ShardedModel::load(model, options.topology, plan, weights, options.runtime);
  return {std::move(sharded), std::move(plan)};
}

ShardResult shard_quant_model(const Model& model, const std::filesystem::path& checkpoint,
                              const ShardOptions& options) {
  const SafetensorsFile file(checkpoint);
  return shard_quant_model(reconcile_with_checkpoint(model, file), file, options);
}

ShardResult shard_quant_model(const std::filesystem::path& checkpoint,
                              const ShardOptions& options) {
  const SafetensorsFile file(checkpoint);
  const std::optional<Config> config = stored_config(file);
  if (!config) {
    refuse("{} holds no model config; pass a Model with it, or write it with `quantize`",
           printable(file.origin()));
  }
  return shard_quant_model(config->model, file, options);
}

}  // namespace shardwright
