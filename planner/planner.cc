#include "shardwright/planner/planner.h"

#include <algorithm>
#include <numeric>

#include <fmt/format.h>

#include "shardwright/core/footprint.h"
#include "shardwright/core/plan_check.h"

namespace shardwright {

// Largest table first, each in the fewest even shards that fit the emptiest ranks.
PlanResult plan_model(const Model& model, const Topology& topology, const PlannerOptions&) {
  const std::vector<TableRef> tables = list_tables(model);
  std::vector<size_t> order(tables.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t t) {
    return tables[t].config->rows() *
           row_bytes(tables[t].config->type(), tables[t].config->embedding_dim);
  });
  Placement placement(tables.size());
  std::vector<int64_t> used(topology.world_size);
  const auto room = [&](int rank) { return topology.capacity_bytes(rank) - used[rank]; };
  const auto place = [&](size_t t) {
    const TableConfig& table = *tables[t].config;
    std::vector<int> ranks;
    for (int rank = 0; rank < topology.world_size; ++rank) {
      if (table.constraints.allows_rank(rank)) ranks.push_back(rank);
    }
    std::ranges::stable_sort(ranks, std::greater(), room);
    for (size_t count = 1; count <= ranks.size(); ++count) {
      for (const ShardingType type : {ShardingType::kTableWise, ShardingType::kColumnWise,
                                      ShardingType::kRowWise, ShardingType::kReplicated}) {
        if (!table.constraints.allows(type)) continue;
        if (count > 1 && type == ShardingType::kTableWise) continue;
        if (count > 1 && type == ShardingType::kColumnWise &&
            table.embedding_dim / static_cast<int64_t>(count) <
                table.constraints.min_partition.value_or(kDefaultMinPartition)) {
          continue;
        }
        const std::vector<Shard> shards = even_shards(table, type, std::span(ranks).first(count));
        const auto bytes = [&](const Shard& shard) {
          return shard_footprint(table, type, shard, topology, model.batch_size).total_bytes();
        };
        if (std::ranges::any_of(shards, [&](auto& s) { return bytes(s) > room(s.rank); })) continue;
        for (const Shard& shard : shards) used[shard.rank] += bytes(shard);
        placement[t] = {type, shards};
        return true;
      }
    }
    return false;
  };
  for (const size_t t : order) {
    if (!place(t)) return {.diagnosis = {tables[t].label() + " fits on no rank"}};
  }
  ShardingPlan plan = to_plan(model, topology, placement);
  const PlanCheck check = check_plan(model, topology, plan);
  if (!check.violations.empty()) return {.diagnosis = {check.violations.front()}};
  plan.estimate.emplace();
  for (const int64_t bytes : used) plan.estimate->ranks.push_back({0, bytes});
  return {.verdict = Verdict::kPlanned, .plan = std::move(plan)};
}

std::string describe_no_plan(const PlanResult& result) {
  return fmt::format("no plan fits: {}", result.diagnosis.cause);
}

}  // namespace shardwright
