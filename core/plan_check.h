// The one plan validator. A plan that it passes runs, and fits.

#pragma once

#include <string>
#include <vector>

#include "shardwright/core/model.h"
#include "shardwright/core/plan.h"
#include "shardwright/core/topology.h"

namespace shardwright {

struct PlanCheck {
  // Every rule that the plan breaks, each naming its table or rank. Empty if the plan is valid.
  std::vector<std::string> violations;
  // Where each table lies. A table that is missing, or whose shards are unsound, has none.
  Placement placement;
};

enum class PlanScope {
  kWholeModel,  // A table that the plan leaves out is a violation.
  kSomeTables,
};

// Checks that the shards of every table cover it exactly once in the shape of their sharding type,
// on ranks that exist, within the table's constraints, and that no rank exceeds its capacity.
// `topology` comes from topology_for_plan().
PlanCheck check_plan(const Model& model, const Topology& topology, const ShardingPlan& plan,
                     PlanScope scope = PlanScope::kWholeModel);

// As check_plan(), but throws an error that lists the violations.
Placement place_plan(const Model& model, const Topology& topology, const ShardingPlan& plan,
                     PlanScope scope = PlanScope::kWholeModel);

}  // namespace shardwright
