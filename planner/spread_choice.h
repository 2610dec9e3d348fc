// Which items a greedy pass spreads over all their ranks.

#pragma once

#include <limits>
#include <vector>

#include "shardwright/planner/relaxation.h"

namespace shardwright::planning {

enum class Spreading { kNo, kAdvised, kRequired };

struct SpreadPolicy {
  // Advised spreads are granted, best value for their bytes first, until all tables would fill this
  // share of all memory. Prices alone cannot do that: alike tables change their minds together.
  double most_fullness = 1;
  // A table over this share of an average rank takes the even row split, if it has one. That is
  // slow, but packs perfectly.
  double split_above = kInfinity;
  int most_split = std::numeric_limits<int>::max();  // How many tables may, for that reason.
};

// By item.
std::vector<Spreading> choose_spreads(const Problem& problem, const Advice& advice,
                                      SpreadPolicy policy);

}  // namespace shardwright::planning
