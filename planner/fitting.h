// Finding room in a layout for an item that is not in it.

#pragma once

#include <optional>

#include "shardwright/planner/budget.h"
#include "shardwright/planner/layout.h"

namespace shardwright::planning {

struct FillLine {
  double limit_ms = kInfinity;
  double free_bytes = 0;            // To be left of a rank's memory.
  std::optional<double> only_link;  // The ms_per_traffic_byte of the ranks to use.
};

// Cuts the item by columns or rows into few pieces: the roomiest rank takes all that it can without
// passing the line, then the next. Empty if the ranks run out.
std::optional<Assignment> cut_to_fit(const Layout& layout, int item, Cut cut, FillLine line,
                                     Budget& budget);

// The item must have a spread.
bool spread_fits(const Layout& layout, int item, double limit_ms, Budget& budget);

// The sum over the assignment's shards.
Load total_load(const Problem& problem, int item, const Assignment& assignment);

}  // namespace shardwright::planning
