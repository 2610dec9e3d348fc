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
  double lower_bound_ms = 0;      // kInfinity: proved impossible.
  bool met_spread_limit = false;  // The search would have spread more tables.
};

// Scores at which the search for the best plan may stop early.
struct Cutoffs {
  double enough_ms = 0;           // A plan this good has been found.
  double useless_ms = kInfinity;  // No plan is this good.
};

Outcome solve(const Problem& problem, double effort, Goal goal, Cutoffs cutoffs = {});

}  // namespace shardwright::planning
