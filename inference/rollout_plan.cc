#include "shardwright/inference/rollout_plan.h"

#include <span>
#include <vector>

#include "shardwright/core/error.h"

namespace shardwright {

Topology with_half_the_memory(Topology topology) {
  for (int64_t& bytes : topology.memory_bytes) bytes /= 2;
  if (topology.host_memory_bytes) *topology.host_memory_bytes /= 2;
  topology.reserve_bytes = ceil_div(topology.reserve_bytes, 2);
  return topology;
}

ShardingPlan choose_rollout_plan(const Model& model, const ShardOptions& options) {
  if (options.sharding_plan || options.topology.memory_bytes.empty())
    return choose_plan(model, options);
  ShardOptions halved = options;
  halved.topology = with_half_the_memory(options.topology);
  // Room for a roll-out is not worth slower lookups, so spilling comes last.
  std::vector<ShardOptions> attempts = {halved, options};
  if (options.topology.spill != Spill::kNone) {
    attempts = {halved, options, halved, options};
    attempts[0].topology.spill = attempts[1].topology.spill = Spill::kNone;
  }
  for (const ShardOptions& attempt : std::span(attempts).first(attempts.size() - 1)) {
    try {
      return choose_plan(model, attempt);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kNoPlan) throw;
    }
  }
  return choose_plan(model, options);
}

int64_t rollout_bytes(const Footprint& footprint) {
  return saturating_add(footprint.total_bytes(), footprint.table_bytes);
}

}  // namespace shardwright
