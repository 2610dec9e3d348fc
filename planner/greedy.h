// A first layout, in one pass.

#pragma once

#include "shardwright/planner/budget.h"
#include "shardwright/planner/layout.h"
#include "shardwright/planner/spread_choice.h"

namespace shardwright::planning {

struct GreedyStyle {
  double target_ms = 0;
  // Spreads go first, while every rank has room. If not, they wait for their turn by size, so that
  // they cannot crowd larger tables out.
  bool spreads_first = true;
  // A cut for memory leaves this share of an average rank free, for small tables to come.
  double headroom = 0;
  // How firmly a shard goes to the class of ranks where its price is least, against balance.
  double loyalty = 0;
  SpreadPolicy spreads;
  // Items that may lie on any rank go last, each to the speed of link that choose_links() gives it.
  bool follows_links = false;
  // By item, if it is not null. Those that are placed in it stay as they are.
  const std::vector<Assignment>* kept = nullptr;
};

// Places the largest items first, each in its advised shape on the ranks that it unbalances least.
// One that would pass the target is cut to fit; if it cannot be, the target rises. The layout is
// complete, but may overfill memory. The budget is charged, not obeyed.
Layout place_greedily(const Problem& problem, const Advice& advice, GreedyStyle style,
                      Budget& budget);

}  // namespace shardwright::planning
