// The ways in which the planner may shard one table, with their costs.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardwright/planner/cost_model.h"

namespace shardwright::planning {

// What, beyond a table's own constraints, limits its search space.
struct SearchRules {
  DeviceType device = DeviceType::kCpu;
  int world_size = 1;
  bool torchrec_compatible = false;
  int64_t column_multiple = 1;
  bool has_idle_ranks = false;  // The problem has only the first ranks of `world_size`.
  int64_t most_widths = 0;      // A table with more possible widths gets a coarser step.
};

// Two or more column shards. Each is at least `least` wide and a multiple of `step`, but for one
// that also takes what is left over: 130 columns in steps of 4 may be cut 64 + 66, not 65 + 65.
struct ColumnCuts {
  int64_t step = 1;
  int64_t least = 1;
  std::vector<ShardCost> by_width;
  ShardCost least_total;     // In each field, the least sum over any cut.
  ShardCost least_pro_rata;  // In each field, the least cost of a column in any shard, times all.

  size_t index(int64_t width) const { return 2 * (width / step) + (width % step != 0 ? 1 : 0); }
  const ShardCost& cost(int64_t width) const { return by_width[index(width)]; }
};

// Two or more row shards of any heights. Together, n of them cost n * per_shard + all_rows: exactly
// in time and traffic, and at least that in bytes.
struct RowCuts {
  ShardCost per_shard;
  ShardCost all_rows;
  // Of the bytes of all_rows, at most these come from rounding, and so may lie with any shard.
  int64_t rounding_bytes = 0;
};

// One shard on every rank of a set: replicas, or TorchRec's even row split. There is nothing to
// choose. Neighbours mostly cost the same, so they are kept as runs.
struct Spread {
  struct Run {
    int begin = 0;  // Positions in the rank set.
    int end = 0;
    ShardCost cost;
  };

  ShardingType type = ShardingType::kReplicated;
  int rank_set = 0;
  std::vector<Run> runs;
  // Replicas behind a front end. That is the whole table on rank 0 with idle copies elsewhere, and
  // a trap for local search, which cannot cut it.
  bool only_rank_0_serves = false;
};

// A table that can be cut can also lie whole. The shards of a table go to different ranks.
struct SearchSpace {
  const TableConfig* table = nullptr;  // One of the alike tables that share this space.
  int rank_set = 0;                    // Index into Problem::rank_sets.
  std::optional<ShardCost> whole;
  std::optional<ColumnCuts> columns;
  std::optional<RowCuts> rows;
  std::optional<Spread> spread;

  bool empty() const { return !whole && !spread; }
};

// Why the table may not use this type; empty if it may. Its ranks are not considered.
std::string why_not(const TableConfig& table, ShardingType type, const SearchRules& rules);

// The type under which the table can lie whole on one rank, if there is one.
std::optional<ShardingType> whole_type(const TableConfig& table, const SearchRules& rules);

// `ranks` is the ascending rank set with index `rank_set`. Set 0 is every rank.
SearchSpace make_search_space(const TableConfig& table, int rank_set, std::span<const int> ranks,
                              const SearchRules& rules, const CostModel& costs);

ShardCost whole_cost(const TableConfig& table, ShardingType type, const CostModel& costs);

}  // namespace shardwright::planning
