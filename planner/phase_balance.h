// Ranks wait for each other after the requests, the lookups and the responses. Equal sums of the
// three, which is what the score asks for, can still leave each phase uneven.

#pragma once

#include "shardwright/planner/budget.h"
#include "shardwright/planner/problem.h"

namespace shardwright::planning {

double predict_ms(const Problem& problem, const Solution& solution);

// Moves and swaps shards to even each phase out, with the score within `limit_ms`. The result has
// the same shards, and a prediction that is no higher.
Solution balance_phases(const Problem& problem, const Solution& solution, double limit_ms,
                        Budget& budget);

}  // namespace shardwright::planning
