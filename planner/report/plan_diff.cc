#include "shardwright/planner/report/plan_diff.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace shardwright {
namespace {

std::vector<Shard> by_rank(std::vector<Shard> shards) {
  std::ranges::sort(shards, {}, [](const Shard& shard) {
    return std::tuple(shard.rank, shard.row_offset, shard.column_offset, shard.rows);
  });
  return shards;
}

double common_values(const Block& a, const Block& b) {
  const int64_t rows =
      std::min(a.row_offset + a.rows, b.row_offset + b.rows) - std::max(a.row_offset, b.row_offset);
  const int64_t columns = std::min(a.column_offset + a.columns, b.column_offset + b.columns) -
                          std::max(a.column_offset, b.column_offset);
  return rows > 0 && columns > 0 ? static_cast<double>(rows) * static_cast<double>(columns) : 0;
}

}  // namespace

PlanDiff diff_plans(const PlanBreakdown& before, const PlanBreakdown& after) {
  PlanDiff diff{before.score_ms};
  for (const RankBreakdown& rank : before.ranks)
    diff.ranks_before.push_back({rank.time_ms(), rank.bytes});
  for (size_t t = 0; t < after.tables.size(); ++t) {
    const TablePlacement& was = before.tables[t].placement;
    const TablePlacement& now = after.tables[t].placement;
    const std::vector<Shard> old_shards = by_rank(was.shards);
    if (was.sharding_type == now.sharding_type && old_shards == by_rank(now.shards)) continue;
    double values = 0;
    double kept = 0;
    for (const Shard& shard : now.shards) {
      values += common_values(shard, shard);
      for (const Shard& old : std::ranges::equal_range(old_shards, shard.rank, {}, &Shard::rank)) {
        if (old.storage.spill == shard.storage.spill) kept += common_values(shard, old);
      }
    }
    const double loaded =
        static_cast<double>(after.tables[t].bytes) * std::max(1 - kept / values, 0.0);
    diff.moves.push_back({t, was, loaded < 0x1p63 ? std::llround(loaded) : kUnlimited});
    diff.loaded_bytes = saturating_add(diff.loaded_bytes, diff.moves.back().loaded_bytes);
  }
  std::ranges::stable_sort(diff.moves, std::greater(), &TableMove::loaded_bytes);
  return diff;
}

}  // namespace shardwright
