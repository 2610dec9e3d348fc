// The search looks only at the slowest rank, so it can leave cuts elsewhere that gain nothing.

#pragma once

#include "shardwright/planner/problem.h"

namespace shardwright::planning {

// Makes each cut or spread item whole, where that raises neither the score nor the total time.
Solution simplify(const Problem& problem, const Solution& solution);

// The same wherever the score stays within `limit_ms`, with the items that save most bytes first.
Solution simplify_within(const Problem& problem, const Solution& solution, double limit_ms);

}  // namespace shardwright::planning
