// Planning the same model again and again, to see what it takes.

#pragma once

#include <optional>

#include "shardwright/core/plan.h"
#include "shardwright/planner/planner_options.h"

namespace shardwright::planning {

// Whether plan_model() would give a plan. Pins that do not suit the model or topology mean no.
bool can_plan(const Model& model, const Topology& topology, const PlannerOptions& options);

// A completed topology with this many ranks, the first of any list of memory sizes.
Topology with_world_size(Topology topology, int world_size);

struct WorldSizes {
  std::optional<int> found;  // The fewest ranks that gave a plan.
  int proven_minimum = 1;  // Every world size from `least` up to this one, excluded, is impossible.
  int first_tried = 1;
};

// More ranks do not always help, as buffers and replicas grow with them, so each world size needs
// its own proof. These are made one by one for a while; past that, sizes are doubled and bisected.
WorldSizes search_world_sizes(const Model& model, const Topology& topology,
                              const PlannerOptions& options, int least);

// The fewest of the first ranks, to within a tenth, on which a short search scores `limit_ms` or
// less. `plan` does, and has its estimate.
int fewest_ranks_within(const Model& model, const Topology& topology, const PlannerOptions& options,
                        const ShardingPlan& plan, double limit_ms);

}  // namespace shardwright::planning
