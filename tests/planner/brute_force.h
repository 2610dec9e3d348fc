// The planner's oracle. It shares the cost models and the validator with the planner, and nothing
// else: it writes out every plan among the options that a certificate covers, and scores each.

#pragma once

#include <optional>

#include "shardwright/tests/planner/problems.h"

namespace shardwright {

// The best score, or infinity if no plan fits. Empty if there are more than `most_plans`.
std::optional<double> best_score_by_brute_force(const TestProblem& problem, double most_plans,
                                                bool may_leave_ranks_idle);

}  // namespace shardwright
