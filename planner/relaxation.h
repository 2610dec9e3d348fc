// The easier problem behind every bound.
//
// Suppose that a plan scores at most some target. Then each of its shards alone fits a rank, and
// all of them together use no more of any resource than the ranks supply. Put any prices on the
// resources, and let each table buy its cheapest option whose shards each fit. If the bill exceeds
// the worth of the supply, there is no such plan.
//
// The resources are the time of each class of ranks, the memory of each class, the time that
// spreads take of every rank, and slots.

#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "shardwright/planner/budget.h"
#include "shardwright/planner/problem.h"
#include "shardwright/planner/rank_classes.h"

namespace shardwright::planning {

// A shard takes one slot for each 1 / (per_rank + 1) of a rank that it exceeds, so a rank has room
// for only `per_rank` slots. With 1, this counts the shards that take over half a rank.
struct SlotRule {
  int per_rank = 0;  // 0: slots are not counted.
  bool by_bytes = false;
  // Another rule, for one slot. A shard below this time or these bytes takes none. One that leaves
  // less than this of a rank takes the whole slot, and any other its share of the rank.
  double threshold = 0;
};

// Limits a market to the plans whose spreads together take this much of every rank.
struct SpreadRange {
  double least_ms = 0;
  double most_ms = kInfinity;
};

// What an item's spread takes of every rank, at least.
double common_ms(const Spread& spread);

struct Market {
  double target_ms = kInfinity;
  SlotRule slots;
  SpreadRange spreads;
  std::vector<double> prices;  // By resource.
  // If so, demand is estimated from a sample of the items. That finds prices, but proves nothing.
  bool is_sampled = false;

  // A table that can only be spread takes its part of every rank, which other shards cannot count
  // on.
  std::vector<bool> must_spread;  // By space.
  std::vector<Load> reserved;     // By class: the least that those tables take of each rank.
};

// An option of a search space, with no ranks chosen.
struct Shape {
  Cut cut = Cut::kWhole;
  std::vector<int64_t> widths;  // Of a column cut.
  bool must_spread = false;
};

// What the relaxation suggests to the search.
struct Advice {
  std::vector<Shape> shapes;  // By space.
  std::vector<Load> prices;   // By rank: of a millisecond, up to 1, and of a byte.
};

// How much of a resource the ranks have if the score is s: fixed + per_ms * s.
struct Supply {
  double fixed = 0;
  double per_ms = 0;
};

// Refers to the problem. Not for concurrent use.
class Relaxation {
 public:
  Relaxation(const Problem& problem, RankClasses classes);

  const RankClasses& classes() const { return classes_; }
  bool has_sample() const { return !sample_.empty(); }
  // By resource. One that does not exist has no supply.
  std::vector<Supply> supplies(SlotRule slots, SpreadRange spreads = {}) const;

  // A market in which time costs the same everywhere, and the rest is free.
  Market open_market(double target_ms, SlotRule slots, Budget& budget,
                     SpreadRange spreads = {}) const;

  // How much of each resource all items use at their cheapest. Empty if an item has no option.
  std::vector<double> demand(const Market& market, Budget& budget) const;

  // The cheapest option of each search space; whole, for a search space that has none within the
  // target.
  std::vector<Shape> shapes(const Market& market, Budget& budget) const;

 private:
  class Shopper;

  const Problem& problem_;
  RankClasses classes_;
  std::vector<int> items_per_space_;
  // Of a problem with very many search spaces: a few, each with the items that it stands for.
  std::vector<std::pair<size_t, int>> sample_;
  // By search space, then by group of its rank set: the tallest row shard that fits in memory.
  std::vector<std::vector<int64_t>> most_rows_;
};

}  // namespace shardwright::planning
