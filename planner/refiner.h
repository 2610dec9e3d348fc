// Among the solutions that score within a limit, looks for the one that a preference likes best.
//
// It anneals with the preference's price as part of the strain. The price's weight falls while the
// layout misses the limit and rises while it meets it, so the cheapest ways to gain time come
// first.

#pragma once

#include <optional>

#include "shardwright/planner/budget.h"
#include "shardwright/planner/layout.h"
#include "shardwright/planner/preference.h"

namespace shardwright::planning {

// `start` is complete, but may miss the limit and overfill memory. Empty if no solution was met.
std::optional<Solution> refine(Layout start, const Preference& preference, double limit_ms,
                               Budget& budget);

}  // namespace shardwright::planning
