// From a model to a placement: solves the problem for each count of ranks that is priced apart, and
// then spends the tolerance.

#pragma once

#include <cstdint>
#include <optional>

#include "shardwright/planner/solve.h"

namespace shardwright::planning {

struct Found {
  std::optional<Placement> placement;
  double lower_bound_ms = 0;  // kInfinity: proved impossible.
  double best_score_ms = 0;
  double fresh_score_ms = 0;  // Without any previous plan.
  double score_ms = 0;        // Of the placement, as the search priced it.
  bool met_spread_limit = false;
  int64_t coarsest_column_step = 1;
};

// The model's ties are merged, or count apart.
Found search_plan(const Model& model, const Topology& topology, const PlannerOptions& options,
                  Goal goal, const CachedShares& shares = {});

}  // namespace shardwright::planning
