// Random changes for the local search to weigh, biased towards those that tend to help.

#pragma once

#include <optional>

#include "shardwright/planner/budget.h"
#include "shardwright/planner/search_rng.h"
#include "shardwright/planner/transfer.h"

namespace shardwright::planning {

inline constexpr double kTransferCost = 40;  // In the units of Budget.

// A rank with the load that it would have after the transfers proposed so far.
struct LoadedRank {
  int rank = 0;
  Load load;
};

// Refers to its arguments.
class Proposer {
 public:
  Proposer(const Layout& layout, SearchRng& rng, Budget& budget)
      : problem_(layout.problem()), layout_(layout), rng_(rng), budget_(budget) {}

  // A rank that the item may use: mostly `favourite`, if there is one; else one that has a piece of
  // it already, or a lightly loaded one.
  int destination(int item, std::optional<int> favourite = std::nullopt);

  // All of the piece; or what relieves the source, what fills the destination, or any part.
  Transfer transfer(const Resident& piece, LoadedRank from, LoadedRank to, double target_ms);

  // A place for an item that has been taken out of the layout. Empty if it can only go back.
  std::optional<Assignment> shape(int item, Cut old_cut, double limit_ms);

 private:
  Cut any_cut(const SearchSpace& space);

  const Problem& problem_;
  const Layout& layout_;
  SearchRng& rng_;
  Budget& budget_;
};

}  // namespace shardwright::planning
