// A solution while it is being built or changed: what lies where, and each rank's load. It may be
// incomplete, and may overfill ranks.

#pragma once

#include <cstdint>
#include <vector>

#include "shardwright/planner/problem.h"

namespace shardwright::planning {

// A plan lists every shard, so spreading thousands of tables over thousands of ranks would take
// gigabytes. Past this many such shards, no table is spread just for speed.
inline constexpr int64_t kMostSpreadShards = int64_t{1} << 17;
// Nor, past this many, for a table that is too slow in any other way.
inline constexpr int64_t kMostNeededSpreadShards = int64_t{1} << 22;

// A piece, as its rank sees it. The shards of a spread are not listed.
struct Resident {
  int item = 0;
  int64_t size = 0;
  Load load;
};

// Refers to the problem.
class Layout {
 public:
  explicit Layout(const Problem& problem);
  Layout(const Problem& problem, const Solution& solution);

  const Problem& problem() const { return *problem_; }
  // Its time includes the rank's base.
  Load load(int rank) const { return loads_[rank]; }
  const std::vector<Resident>& residents(int rank) const { return residents_[rank]; }
  const std::vector<Assignment>& assignments() const { return assignments_; }
  // Null if the item has no piece there.
  const Resident* find(int item, int rank) const;

  // Whether the search should consider it.
  bool may_spread(int item) const;

  bool has_met_spread_limit() const;  // It is at the limit, with an item that could be spread.

  bool fits_memory() const;
  double score_ms() const;
  Solution solution() const { return {assignments_, score_ms()}; }

  // Replaces whatever the item had. An assignment with no pieces, unless a spread, takes it out.
  void assign(int item, const Assignment& assignment);

 private:
  void remove(int item);

  const Problem* problem_;
  std::vector<Load> loads_;
  std::vector<std::vector<Resident>> residents_;
  std::vector<Assignment> assignments_;
  std::vector<std::vector<int>> seats_;  // By item and piece: its index among the rank's residents.
  int64_t spread_shards_ = 0;
};

}  // namespace shardwright::planning
