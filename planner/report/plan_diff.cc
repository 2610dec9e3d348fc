#include "shardwright/planner/report/plan_diff.h"

#include <algorithm>
#include <tuple>

namespace shardwright {
namespace {

std::vector<Shard> by_rank(std::vector<Shard> shards) {
  std::ranges::sort(shards, {}, [](const Shard& shard) {
    return std::tuple(shard.rank, shard.row_offset, shard.column_offset, shard.rows);
  });
  return shards;
}

}  // namespace

PlanDiff diff_plans(const PlanBreakdown& before, const PlanBreakdown& after) {
  PlanDiff diff{before.score_ms};
  for (const RankBreakdown& rank : before.ranks)
    diff.ranks_before.push_back({rank.time_ms(), rank.bytes});
  for (size_t t = 0; t < after.tables.size(); ++t) {
    const TablePlacement& was = before.tables[t].placement;
    const TablePlacement& now = after.tables[t].placement;
    if (was.sharding_type == now.sharding_type && by_rank(was.shards) == by_rank(now.shards))
      continue;
    diff.moves.push_back({t, was, loaded_bytes(was, now, after.tables[t].bytes)});
    diff.loaded_bytes = saturating_add(diff.loaded_bytes, diff.moves.back().loaded_bytes);
  }
  std::ranges::stable_sort(diff.moves, std::greater(), &TableMove::loaded_bytes);
  return diff;
}

}  // namespace shardwright
