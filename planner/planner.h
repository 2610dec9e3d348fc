// The planner: from a model and a topology to a plan, with a proof of how good the plan is.
//
// Results depend on the arguments alone, never on the clock. Every function here may be called from
// many threads at once, and expects a completed model.

#pragma once

#include "shardwright/core/model.h"
#include "shardwright/core/plan.h"
#include "shardwright/core/topology.h"
#include "shardwright/planner/plan_result.h"
#include "shardwright/planner/planner_options.h"

namespace shardwright {

// Throws if the effort or the tolerance is out of range.
void check_planner_options(const PlannerOptions& options);

// Completes a topology. A world size that it does not state is the previous plan's, or else the
// pinned plan's.
Topology topology_for_options(Topology topology, const PlannerOptions& options);

// `topology` is a completed one. That no plan fits is a result. Throws if the options, a pinned
// plan among them, are invalid.
PlanResult plan_model(const Model& model, const Topology& topology,
                      const PlannerOptions& options = {});

// The fewest ranks on which a short search does as well as the plan of `result`, or comes within 2%
// of its best score. Unset if every rank has batches of its own, and so cannot stay idle.
std::optional<int> count_ranks_worth_using(const Model& model, const Topology& topology,
                                           const PlannerOptions& options, const PlanResult& result);

struct FewestRanks {
  Topology topology;       // With the fewest ranks on which a plan was found.
  int proven_minimum = 1;  // On any fewer ranks, a plan is impossible.
  PlanResult result;       // For `topology`. If no world size gave a plan, it says why not.
};

// `topology` need not be completed, and its world size is ignored. If it lists each rank's memory,
// ranks are taken from the front of the list.
FewestRanks plan_on_fewest_ranks(const Model& model, const Topology& topology,
                                 const PlannerOptions& options = {});

}  // namespace shardwright
