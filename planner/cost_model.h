// What a shard costs its rank, in time and in bytes. Costs add up over a rank's shards.
// docs/planner.md gives the formulas.

#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "shardwright/core/plan.h"
#include "shardwright/core/routing.h"
#include "shardwright/planner/planner_options.h"

namespace shardwright {

struct ShardCost {
  double compute_ms = 0;
  // To and from other ranks, for each step of serving. What this takes in time depends on the rank
  // (see RankCost), and is nothing on a front end, whose own shards send nothing.
  double traffic_bytes = 0;
  int64_t bytes = 0;
  double request_bytes = 0;  // The part of the traffic that comes before the lookups.

  ShardCost& operator+=(const ShardCost& other);
};

struct RankCost {
  double messages_ms = 0;  // Paid on every call, whatever the rank holds.
  double ms_per_traffic_byte = 0;
};

// Immutable, so safe to share between threads.
class CostModel {
 public:
  virtual ~CostModel() = default;

  // What a shard saves if it shares the rows of a table that it is tied to.
  virtual int64_t shared_bytes(const TableConfig& /*table*/, const Shard& /*shard*/) const {
    return 0;
  }

  // The others price a shard whose rows are in memory. This turns such a price into that of the
  // shard's own storage.
  virtual ShardCost with_storage(ShardCost in_memory, const TableConfig& /*table*/,
                                 const Shard& /*shard*/, Replicas /*replicas*/) const {
    return in_memory;
  }

  // For a shard that is not a replica. The lower bound relies on three things. Bytes never fall
  // as rows are added to a part of a table. Time and traffic are affine in the rows of such a
  // part, unless the model allows even row splits only. Joining two row shards costs nothing more.
  virtual ShardCost shard_cost(const TableConfig& table, ShardingType type,
                               const Block& block) const = 0;

  // The same on every rank but rank 0. Throws if the model cannot price replicas.
  virtual ShardCost replica_cost(const TableConfig& table, Replicas replicas, int rank) const = 0;

  // n row shards hold at least the bytes of the whole table, plus n - 1 times this.
  virtual int64_t row_shard_overhead_bytes(const TableConfig& table) const = 0;

  virtual RankCost rank_cost(int rank) const = 0;

  // If so, a call takes the sum of the ranks' times; if not, the longest of them.
  virtual bool ranks_share_threads() const = 0;

  // The time of a call, given rank_costs(). Unlike the score, it is not a sum over shards, since
  // ranks wait for each other after each phase. 0 if the model makes no prediction.
  virtual double predicted_ms(std::span<const ShardCost> /*ranks*/) const { return 0; }
};

// Whether ranks have no batches of their own, so that those without shards need not take part.
bool may_stay_idle(CostModelKind kind, const Topology& topology);

// Messages and traffic cost less if only the first rank, or only the first host, is in use. These
// are the counts of ranks that are priced apart for that reason, from all of them down.
std::vector<int> priced_rank_counts(CostModelKind kind, const Topology& topology);

// For the tables of `model` at its batch size. It keeps no reference to either argument.
// `ranks_in_use` is one of priced_rank_counts(), or 0 for all. The other ranks cost nothing.
std::unique_ptr<CostModel> make_cost_model(CostModelKind kind, const Topology& topology,
                                           const Model& model, int ranks_in_use = 0);

Replicas replicas_of(const TablePlacement& placed);

// One for each of the table's shards.
std::vector<ShardCost> shard_costs(const CostModel& costs, const TableConfig& table,
                                   const TablePlacement& placed, bool shares_rows = false);

// The sum over each rank's shards.
std::vector<ShardCost> rank_costs(const CostModel& costs, const Model& model, int world_size,
                                  const Placement& placement);

// Each rank's time and bytes, the score and the prediction. The lower bound is left at 0.
PlanEstimate estimate_placement(const CostModel& costs, const Model& model, int world_size,
                                const Placement& placement);

struct ScoredPlacement {
  std::unique_ptr<CostModel> costs;
  PlanEstimate estimate;
};

// On whichever of priced_rank_counts() holds the placement and scores least.
ScoredPlacement score_placement(CostModelKind kind, const Topology& topology, const Model& model,
                                const Placement& placement);

}  // namespace shardwright
