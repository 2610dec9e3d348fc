// The search, from the first bound to the last proof.

#pragma once

#include <optional>

#include "shardwright/planner/problem.h"

namespace shardwright::planning {

enum class Goal {
  kBestPlan,
  kAnyPlan,  // Stops at the first plan. It finds one exactly when kBestPlan does.
};

struct Outcome {
  std::optional<Solution> solution;
  double lower_bound_ms = 0;  // kInfinity: proved impossible.
};

Outcome solve(const Problem& problem, double effort, Goal goal);

}  // namespace shardwright::planning
