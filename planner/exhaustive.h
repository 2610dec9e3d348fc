// Branch and bound over every option of every item, for small problems.

#pragma once

#include "shardwright/planner/budget.h"
#include "shardwright/planner/problem.h"

namespace shardwright::planning {

// Whether the search has any hope of finishing. It is judged by size, not by counting plans.
bool is_small(const Problem& problem);

// Replaces `best` with any better solution that it meets; a score of kInfinity stands for none.
// Returns a lower bound: 0 if the budget ran out, and kInfinity if no plan fits. Otherwise that is
// the best score, unless a better plan might need two tall tables cut by rows on a common rank:
// their heights are too many to list, and are bounded instead.
double search_exhaustively(const Problem& problem, Solution& best, Budget& budget);

}  // namespace shardwright::planning
