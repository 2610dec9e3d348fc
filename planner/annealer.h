// Local search: simulated annealing on how far ranks exceed a target time and their memory.

#pragma once

#include <optional>

#include "shardwright/planner/budget.h"
#include "shardwright/planner/layout.h"

namespace shardwright::planning {

// Changes a complete layout until it fits memory, heeding time only a little. Empty if the budget
// runs out first.
std::optional<Solution> repair_memory(Layout layout, Budget& budget);

struct Aim {
  double bound_ms = 0;   // No plan is better.
  double enough_ms = 0;  // The search stops at this score.
  int most_rounds = 16;  // The budget is shared among these. Each starts hot, from the best so far.
  std::vector<Load> prices;  // By rank, as in Advice. Empty: time costs the same everywhere.
};

// The best solution met on the way from `start`.
Solution anneal(const Problem& problem, Solution start, const Aim& aim, Budget& budget);

}  // namespace shardwright::planning
