#include "shardwright/planner/report/breakdown.h"

#include <algorithm>

#include "shardwright/core/footprint.h"
#include "shardwright/core/ties.h"
#include "shardwright/planner/cost_model.h"
#include "shardwright/planner/spill_cost.h"

namespace shardwright {
namespace {

void add_spill(const TableConfig& config, const Topology& topology, const SpillCosts& costs,
               bool shares_rows, TableBreakdown& table) {
  const Replicas replicas = replicas_of(table.placement);
  double weight = 0;
  for (const Shard& shard : table.placement.shards) {
    if (!shard.storage.spills()) continue;
    const double batches = shard_load(topology, replicas, shard.rank).batches;
    const double share = batches * static_cast<double>(shard.rows);
    table.cached_ids += costs.ids({&config, shard, batches});
    table.hit_rate += share * costs.hit_rate(config, costs.cached_share(config, shard));
    weight += share;
    if (shares_rows) continue;
    table.spilled_bytes = saturating_add(
        table.spilled_bytes, shard_rows_bytes(config, shard, topology.resident_row_alignment()));
    table.cache_bytes = saturating_add(table.cache_bytes, shard.storage.cache_bytes);
  }
  if (weight > 0) table.hit_rate /= weight;
}

}  // namespace

int PlanBreakdown::slowest_rank() const {
  return static_cast<int>(std::ranges::max_element(ranks, {}, &RankBreakdown::time_ms) -
                          ranks.begin());
}

int PlanBreakdown::fullest_rank() const {
  const auto fullness = [](const RankBreakdown& rank) {
    return static_cast<double>(rank.bytes) /
           static_cast<double>(std::max<int64_t>(rank.capacity_bytes, 1));
  };
  return static_cast<int>(std::ranges::max_element(ranks, {}, fullness) - ranks.begin());
}

int64_t PlanBreakdown::most_bytes() const {
  int64_t most = 1;
  for (const RankBreakdown& rank : ranks) {
    most =
        std::max({most, rank.bytes, rank.capacity_bytes == kUnlimited ? 0 : rank.capacity_bytes});
  }
  return most;
}

PlanBreakdown break_down(const Model& model, const Topology& topology, const Placement& placement,
                         CostModelKind cost_model) {
  const auto [costs, estimate] = score_placement(cost_model, topology, model, placement);
  PlanBreakdown breakdown{cost_model, topology, model.batch_size, costs->ranks_share_threads(),
                          estimate.score_ms};
  breakdown.predicted_ms = estimate.predicted_ms;
  for (int rank = 0; rank < topology.world_size; ++rank) {
    breakdown.ranks.push_back({.messages_ms = costs->rank_cost(rank).messages_ms,
                               .capacity_bytes = topology.capacity_bytes(rank)});
  }
  const std::vector<TableRef> tables = list_tables(model);
  const SpillCosts spill_costs(topology, model.batch_size);
  const std::vector<bool> shares = shares_rows(model, placement);
  for (size_t t = 0; t < tables.size(); ++t) {
    const TableConfig& config = *tables[t].config;
    const std::string prefix = model.modules.size() > 1 ? tables[t].module->path + "/" : "";
    TableBreakdown table{prefix + config.name, config.rows(), config.embedding_dim, config.type(),
                         placement[t]};
    const std::vector<ShardCost> each = shard_costs(*costs, config, placement[t], shares[t]);
    for (size_t s = 0; s < each.size(); ++s) {
      const Shard& shard = placement[t].shards[s];
      const double traffic_ms =
          each[s].traffic_bytes * costs->rank_cost(shard.rank).ms_per_traffic_byte;
      RankBreakdown& rank = breakdown.ranks[shard.rank];
      rank.lookup_ms += each[s].compute_ms;
      rank.traffic_ms += traffic_ms;
      rank.bytes = saturating_add(rank.bytes, each[s].bytes);
      rank.shards.push_back({shard, t, each[s].compute_ms + traffic_ms, each[s].bytes});
      table.time_ms += rank.shards.back().time_ms;
      table.bytes = saturating_add(table.bytes, each[s].bytes);
    }
    add_spill(config, topology, spill_costs, shares[t], table);
    breakdown.tables.push_back(std::move(table));
  }
  for (RankBreakdown& rank : breakdown.ranks) {
    std::ranges::stable_sort(rank.shards, std::greater(), &ShardBreakdown::time_ms);
  }
  return breakdown;
}

}  // namespace shardwright
