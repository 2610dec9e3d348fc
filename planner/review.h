// Validating and scoring any plan, ours or not, under a cost model.

#pragma once

#include <string>
#include <vector>

#include "shardwright/core/plan.h"
#include "shardwright/planner/planner_options.h"

namespace shardwright {

struct PlanReview {
  std::vector<std::string> violations;  // Empty if the plan is valid.
  std::vector<std::string> warnings;
  Placement placement;    // No shards for a table that is missing or unsound.
  PlanEstimate estimate;  // Of the tables that have shards. Its lower bound is 0.
};

// As check_plan(), with two differences. Under the `torchrec` cost model, capacity is checked
// against TorchRec's bytes, and real bytes that do not fit are a warning. If TorchRec must execute
// the plan, whatever it cannot execute is a violation. `topology` comes from topology_for_plan().
PlanReview review_plan(const Model& model, const Topology& topology, const ShardingPlan& plan,
                       const PlannerOptions& options);

}  // namespace shardwright
