// Plans a model that does not fit its ranks' memory, by letting shards spill.
//
//   1. The memory of all ranks is shared among the tables, as if it were one (cache_budget.h).
//   2. The ordinary search places the tables, each at the size that it was given. If they cannot be
//      packed, step 1 is repeated with less.
//   3. Each rank's memory is shared anew among the shards that it got, so none is left over.

#pragma once

#include <optional>

#include "shardwright/planner/problem.h"
#include "shardwright/planner/search.h"

namespace shardwright::planning {

// Whether the planner may. Throws if the topology's spill does not suit its device or the options.
bool may_spill(const Topology& topology, const PlannerOptions& options);

// The rest needs may_spill(), and a topology with limited memory.

std::optional<Found> place_with_spill(const Model& model, const Topology& topology,
                                      const PlannerOptions& options, Goal goal);

// With the smallest cache for each table that spilling makes smaller.
Problem make_smallest_problem(const Model& model, const Topology& topology,
                              const PlannerOptions& options);

// What misses add to the sum of the ranks' times, at least.
double least_spill_ms(const Model& model, const Topology& topology);

}  // namespace shardwright::planning
