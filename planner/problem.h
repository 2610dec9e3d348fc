// The planning problem as the solvers see it, and a solution to it. Names, constraints and pins are
// gone: there are items with search spaces, and ranks with room.
//
// Bytes are doubles from here on, which is exact up to 8 PiB. The validator has the last word.

#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <vector>

#include "shardwright/planner/cost_model.h"
#include "shardwright/planner/search_space.h"
#include "shardwright/planner/spilling_costs.h"

namespace shardwright::planning {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Load {
  double ms = 0;
  double bytes = 0;

  Load operator+(const Load& other) const { return {ms + other.ms, bytes + other.bytes}; }
  Load operator-(const Load& other) const { return {ms - other.ms, bytes - other.bytes}; }
  bool operator==(const Load&) const = default;
};

struct Rank {
  double base_ms = 0;  // Messages and pinned tables.
  double ms_per_traffic_byte = 0;
  double room_bytes = 0;  // After pinned tables, so it can be negative; or kInfinity.

  Load load(const ShardCost& cost) const {
    return {cost.compute_ms + cost.traffic_bytes * ms_per_traffic_byte,
            static_cast<double>(cost.bytes)};
  }
};

// A table, or a colocate group, that is still to be placed.
struct Item {
  int space = 0;
  std::vector<size_t> tables;  // Table indices.
};

enum class Cut { kWhole, kColumns, kRows, kSpread };

struct Piece {
  int rank = 0;
  int64_t size = 0;  // Columns or rows, by the cut. 1 for a whole item.

  bool operator==(const Piece&) const = default;
};

struct Assignment {
  Cut cut = Cut::kWhole;
  std::vector<Piece> pieces;  // On different ranks. None for a spread.

  bool is_placed() const { return cut == Cut::kSpread || !pieces.empty(); }
  bool operator==(const Assignment&) const = default;
};

// It fits every rank's memory.
struct Solution {
  std::vector<Assignment> items;
  double score_ms = kInfinity;
};

// Refers to the Model that it was made from.
struct Problem {
  std::vector<TableRef> tables;
  std::shared_ptr<const CostModel> costs;
  SearchRules rules;
  Placement pinned;                     // No shards for a table that is free.
  std::vector<ShardCost> pinned_costs;  // By rank.

  bool sums_ranks = false;  // The score is the sum of the ranks' times, not the longest.
  std::vector<Rank> ranks;
  std::vector<std::vector<int>> rank_sets;  // Each ascending. Set 0 is every rank.
  std::vector<SearchSpace> spaces;
  std::vector<Item> items;

  int world_size() const { return static_cast<int>(ranks.size()); }
  int item_count() const { return static_cast<int>(items.size()); }
  const SearchSpace& space_of(int item) const { return spaces[items[item].space]; }
  double combine(double score_ms, double rank_ms) const {
    return sums_ranks ? score_ms + rank_ms : std::max(score_ms, rank_ms);
  }

  // A piece that spans the table costs the same as the whole.
  ShardCost piece_cost(const SearchSpace& space, Cut cut, int64_t size) const;
  // The tallest row shard, short of the whole table, within these bytes.
  int64_t most_rows(const SearchSpace& space, double bytes) const;

  int64_t shard_count(const Spread& spread) const { return std::ssize(rank_sets[spread.rank_set]); }

  // Calls visit(rank, load) for each shard of the spread.
  template <typename Visit>
  void for_each_shard(const Spread& spread, const Visit& visit) const {
    for (const Spread::Run& run : spread.runs) {
      for (int i = run.begin; i < run.end; ++i) {
        const int rank = rank_sets[spread.rank_set][i];
        visit(rank, ranks[rank].load(run.cost));
      }
    }
  }
};

// What the sizes of an item's pieces add up to.
inline int64_t extent(const SearchSpace& space, Cut cut) {
  if (cut == Cut::kColumns) return space.table->embedding_dim;
  return cut == Cut::kRows ? space.table->rows() : 1;
}

// TorchRec's planner cuts columns only in these.
inline int64_t column_multiple_of(CostModelKind kind) {
  return kind == CostModelKind::kTorchRec ? 4 : 1;
}

// Throws if the pinned plan is invalid for any reason but memory, or if the constraints force more
// shards than a plan may have. `ranks_in_use` is as for make_cost_model(), and has the pinned ones.
Problem make_problem(const Model& model, const Topology& topology, const PlannerOptions& options,
                     const CachedShares& shares = {}, int ranks_in_use = 0);

Placement to_placement(const Problem& problem, const Solution& solution);

}  // namespace shardwright::planning
