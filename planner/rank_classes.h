// Ranks sorted into a few classes. The lower bound pools the time and the memory of each class.

#pragma once

#include <vector>

#include "shardwright/planner/problem.h"

namespace shardwright::planning {

// Some ranks with the same link. A shard that does not fit `best` fits none of them.
struct RankGroup {
  int class_index = 0;
  Rank best;                   // The least base time and the most room among them.
  std::vector<int> positions;  // Where they stand in their rank set, ascending.

  int count() const { return static_cast<int>(positions.size()); }
  int count_within(const Spread::Run& run) const;
};

struct RankClasses {
  // by_set[s] divides rank set s by class. by_set[0] holds every class, in order.
  std::vector<std::vector<RankGroup>> by_set;
  std::vector<Load> totals;  // By class: the sums of base times and of room.

  int count() const { return static_cast<int>(totals.size()); }
};

// One class for each speed of link.
RankClasses classes_by_link(const Problem& problem);

// Also tells apart ranks that differ in which tables may use them, in room and in base time, as far
// as a handful of classes allows.
RankClasses finest_classes(const Problem& problem);

}  // namespace shardwright::planning
