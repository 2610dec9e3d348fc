#include "shardwright/planner/cost_model.h"

#include <algorithm>

#include "shardwright/core/ties.h"
#include "shardwright/planner/inference_cost.h"
#include "shardwright/planner/torchrec_cost.h"

namespace shardwright {

ShardCost& ShardCost::operator+=(const ShardCost& other) {
  compute_ms += other.compute_ms;
  traffic_bytes += other.traffic_bytes;
  request_bytes += other.request_bytes;
  bytes = saturating_add(bytes, other.bytes);
  return *this;
}

bool may_stay_idle(CostModelKind kind, const Topology& topology) {
  return kind == CostModelKind::kInference &&
         (topology.serving == Serving::kLocal || topology.serving == Serving::kFrontEnd);
}

std::vector<int> priced_rank_counts(CostModelKind kind, const Topology& topology) {
  std::vector<int> counts = {topology.world_size};
  if (!may_stay_idle(kind, topology)) return counts;
  if (topology.host_count() > 1) counts.push_back(topology.local_world_size);
  const bool one_rank_is_alike =
      topology.serving == Serving::kLocal && topology.compute_device == DeviceType::kCpu;
  if (counts.back() > 1 && !one_rank_is_alike) counts.push_back(1);
  return counts;
}

std::unique_ptr<CostModel> make_cost_model(CostModelKind kind, const Topology& topology,
                                           const Model& model, int ranks_in_use) {
  if (kind == CostModelKind::kTorchRec) return make_torchrec_cost_model(topology, model.batch_size);
  return make_inference_cost_model(
      topology, model,
      {ranks_in_use > 0 ? ranks_in_use : topology.world_size, kind == CostModelKind::kFleet});
}

Replicas replicas_of(const TablePlacement& placed) {
  if (placed.sharding_type != ShardingType::kReplicated) return {};
  return {static_cast<int>(placed.shards.size()),
          std::ranges::count(placed.shards, 0, &Shard::rank) > 0};
}

std::vector<ShardCost> shard_costs(const CostModel& costs, const TableConfig& table,
                                   const TablePlacement& placed, bool shares_rows) {
  const Replicas replicas = replicas_of(placed);
  std::vector<ShardCost> result;
  result.reserve(placed.shards.size());
  for (const Shard& shard : placed.shards) {
    result.push_back(placed.sharding_type == ShardingType::kReplicated
                         ? costs.replica_cost(table, replicas, shard.rank)
                         : costs.shard_cost(table, placed.sharding_type, shard));
    result.back() = costs.with_storage(result.back(), table, shard, replicas);
    if (shares_rows) result.back().bytes -= costs.shared_bytes(table, shard);
  }
  return result;
}

std::vector<ShardCost> rank_costs(const CostModel& costs, const Model& model, int world_size,
                                  const Placement& placement) {
  std::vector<ShardCost> sums(world_size);
  const std::vector<bool> shares = shares_rows(model, placement);
  const std::vector<TableRef> tables = list_tables(model);
  for (size_t t = 0; t < tables.size(); ++t) {
    if (placement[t].shards.empty()) continue;
    const std::vector<ShardCost> each =
        shard_costs(costs, *tables[t].config, placement[t], shares[t]);
    for (size_t s = 0; s < each.size(); ++s) sums[placement[t].shards[s].rank] += each[s];
  }
  return sums;
}

PlanEstimate estimate_placement(const CostModel& costs, const Model& model, int world_size,
                                const Placement& placement) {
  const std::vector<ShardCost> sums = rank_costs(costs, model, world_size, placement);
  PlanEstimate estimate{.predicted_ms = costs.predicted_ms(sums)};
  for (int rank = 0; rank < world_size; ++rank) {
    const RankCost own = costs.rank_cost(rank);
    const double time_ms = own.messages_ms + sums[rank].compute_ms +
                           sums[rank].traffic_bytes * own.ms_per_traffic_byte;
    estimate.ranks.push_back({time_ms, sums[rank].bytes});
    estimate.score_ms = costs.ranks_share_threads() ? estimate.score_ms + time_ms
                                                    : std::max(estimate.score_ms, time_ms);
  }
  return estimate;
}

ScoredPlacement score_placement(CostModelKind kind, const Topology& topology, const Model& model,
                                const Placement& placement) {
  int highest_rank = 0;
  for (const TablePlacement& placed : placement) {
    for (const Shard& shard : placed.shards) highest_rank = std::max(highest_rank, shard.rank);
  }
  ScoredPlacement best;
  for (const int count : priced_rank_counts(kind, topology)) {
    if (count <= highest_rank) break;
    std::unique_ptr<CostModel> costs = make_cost_model(kind, topology, model, count);
    PlanEstimate estimate = estimate_placement(*costs, model, topology.world_size, placement);
    if (!best.costs || estimate.score_ms <= best.estimate.score_ms)
      best = {std::move(costs), std::move(estimate)};
  }
  return best;
}

}  // namespace shardwright
