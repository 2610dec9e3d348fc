// Sharing the rows of one table among given ranks, so that the slowest of them is fastest.

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "shardwright/planner/problem.h"

namespace shardwright::planning {

// `loads` is by rank, and already includes a shard of one row of the table on each rank of
// `pieces`. Sets the pieces' sizes, and adds the other rows to the loads. Returns false, changing
// nothing, if the rows do not fit memory. The result is the best possible, to rounding.
bool fill_rows(const Problem& problem, const SearchSpace& space, std::span<Piece> pieces,
               std::span<Load> loads);

}  // namespace shardwright::planning
