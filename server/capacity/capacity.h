// How many machines serve a model at a load, within a 99th percentile. docs/capacity.md has the
// method. Results depend on the arguments alone.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardwright/core/plan.h"
#include "shardwright/planner/planner_options.h"
#include "shardwright/server/capacity/dense_cost.h"
#include "shardwright/server/capacity/queueing.h"

namespace shardwright::server {

struct CapacityQuestion {
  double qps = 0;  // A query is one batch.
  double p99_ms = 0;
  int cores = 1;
  int spare_replicas = 1;         // That may be lost with the target still met.
  std::optional<int> world_size;  // Unset: whichever takes the fewest machines.
  DenseCost dense;
};

// The fewest machines that meet a target.
struct Sizing {
  size_t layout = 0;  // Into Capacity::layouts.
  Replica replica;
  int64_t replicas = 0;  // With the spare ones.

  int64_t machines() const { return replicas * replica.work.ranks; }
};

struct Capacity {
  CapacityQuestion question;
  int64_t batch_size = 0;
  std::vector<QueryWork> layouts;  // One for each world size that was tried and holds the model.
  Sizing sizing;
  ShardingPlan plan;  // With its fleet.

  // Of a machine.
  int64_t memory_bytes = 0;
  int64_t server_bytes = 0;  // Set aside for its processes.
  int64_t shard_bytes = 0;   // Of one version, on the fullest one.
  bool has_room_for_reload = true;

  std::vector<std::string> warnings;
  std::vector<std::string> extrapolated;  // The parts that were not measured for this question.

  int64_t live_replicas() const { return sizing.replicas - question.spare_replicas; }
  // These two are with the spare replicas lost.
  double p99_ms() const;
  double most_qps() const;
};

// Among the layouts, for any load and target. Unset if none is fast enough.
std::optional<Sizing> size_fleet(const std::vector<QueryWork>& layouts,
                                 const CapacityQuestion& question);

// The topology's memory is that of a machine, and its world sizes and serving are ignored. Throws
// ErrorKind::kNoPlan, naming what limits it, if no fleet meets the target.
Capacity plan_capacity(const Model& model, const Topology& topology, const PlannerOptions& options,
                       const CapacityQuestion& question);

}  // namespace shardwright::server
