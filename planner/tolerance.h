// Spends the tolerance: from the best solution to one that an operator would rather have.

#pragma once

#include "shardwright/planner/problem.h"

namespace shardwright::planning {

struct Choice {
  Solution solution;
  double price = 0;  // Less is better. Choices for one model and its options compare by it.
};

// In both, `best` scores within `limit_ms`, and so does the result.

// The fewest bytes and shards, with even phases.
Choice choose_frugal(double effort, const Problem& problem, const Solution& best, double limit_ms);

// The fewest bytes moved. `previous` is from match_previous().
Choice choose_stable(double effort, const Placement& previous, const Problem& problem,
                     const Solution& best, double limit_ms);

}  // namespace shardwright::planning
