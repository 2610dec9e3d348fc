// Where a plan's time and memory go. Every report is drawn from this.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardwright/core/plan.h"
#include "shardwright/planner/planner_options.h"

namespace shardwright {

struct ShardBreakdown : Shard {
  size_t table = 0;
  double time_ms = 0;
  int64_t bytes = 0;
};

struct TableBreakdown {
  std::string name;  // As the user wrote it, after its module's path if there are several modules.
  int64_t rows = 0;
  int64_t columns = 0;
  DataType data_type = DataType::kInt8;
  TablePlacement placement;
  double time_ms = 0;  // Summed over its shards, as are the bytes.
  int64_t bytes = 0;

  // Of its shards that spill.
  int64_t spilled_bytes = 0;
  int64_t cache_bytes = 0;
  double cached_ids = 0;  // That they look up in each call.
  double hit_rate = 0;    // That is expected of those.
};

struct RankBreakdown {
  double lookup_ms = 0;
  double traffic_ms = 0;
  double messages_ms = 0;
  int64_t bytes = 0;
  int64_t capacity_bytes = 0;          // Or kUnlimited.
  std::vector<ShardBreakdown> shards;  // Slowest first.

  double time_ms() const { return messages_ms + lookup_ms + traffic_ms; }
};

// It owns all that it holds.
struct PlanBreakdown {
  CostModelKind cost_model = CostModelKind::kInference;
  Topology topology;
  int64_t batch_size = 0;
  bool ranks_share_threads = false;  // Then the score is the sum of the ranks' times.
  double score_ms = 0;
  std::vector<TableBreakdown> tables;
  std::vector<RankBreakdown> ranks;
  double predicted_ms = 0;  // As in PlanEstimate.

  int slowest_rank() const;
  int fullest_rank() const;  // By the share of its capacity; by bytes if that is unlimited.
  // What a full bar stands for.
  double most_time_ms() const { return ranks[slowest_rank()].time_ms(); }
  int64_t most_bytes() const;
};

// `placement` is that of a valid plan.
PlanBreakdown break_down(const Model& model, const Topology& topology, const Placement& placement,
                         CostModelKind cost_model);

}  // namespace shardwright
