#include "shardwright/inference/rollout_plan.h"

#include "shardwright/core/error.h"

namespace shardwright {

ShardingPlan choose_rollout_plan(const Model& model, const ShardOptions& options) {
  if (options.sharding_plan || options.topology.memory_bytes.empty())
    return choose_plan(model, options);
  ShardOptions halved = options;
  for (int64_t& bytes : halved.topology.memory_bytes) bytes /= 2;
  halved.topology.reserve_bytes = ceil_div(halved.topology.reserve_bytes, 2);
  try {
    return choose_plan(model, halved);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNoPlan) throw;
    return choose_plan(model, options);
  }
}

int64_t rollout_bytes(const Footprint& footprint) {
  return saturating_add(footprint.total_bytes(), footprint.table_bytes);
}

}  // namespace shardwright
