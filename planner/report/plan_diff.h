// What changes when one plan of a model replaces another.

#pragma once

#include <cstdint>
#include <vector>

#include "shardwright/planner/report/breakdown.h"

namespace shardwright {

struct TableMove {
  size_t table = 0;
  TablePlacement before;
  // The part of the table's new bytes that their ranks did not hold before, and so must load.
  int64_t loaded_bytes = 0;
};

struct PlanDiff {
  double score_before_ms = 0;
  std::vector<RankEstimate> ranks_before;
  std::vector<TableMove> moves;  // Most bytes first.
  int64_t loaded_bytes = 0;
};

// The plans may have different world sizes. The order in which shards are listed does not count.
PlanDiff diff_plans(const PlanBreakdown& before, const PlanBreakdown& after);

}  // namespace shardwright
