// Changes that make a plan fit. Each is checked by planning with it.

#pragma once

#include <vector>

#include "shardwright/planner/diagnosis.h"
#include "shardwright/planner/plan_result.h"
#include "shardwright/planner/planner_options.h"

namespace shardwright::planning {

std::vector<Remedy> find_remedies(const Model& model, const Topology& topology,
                                  const PlannerOptions& options, const Obstacle& obstacle);

}  // namespace shardwright::planning
