#include "shardwright/core/plan.h"

#include <algorithm>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/limits.h"

namespace shardwright {

bool TablePlacement::spills() const {
  return std::ranges::any_of(shards, &ShardStorage::spills, &Shard::storage);
}

std::vector<Shard> even_shards(const TableConfig& table, ShardingType type,
                               std::span<const int> ranks) {
  const int64_t count = std::ssize(ranks);
  std::vector<Shard> shards;
  shards.reserve(ranks.size());
  for (int64_t i = 0; i < count; ++i) {
    Block block{.rows = table.rows(), .columns = table.embedding_dim};
    if (type == ShardingType::kRowWise) {
      const int64_t height = ceil_div(table.rows(), count);
      block.row_offset = std::min(i * height, table.rows());
      block.rows = std::min(height, table.rows() - block.row_offset);
    } else if (type == ShardingType::kColumnWise) {
      block.column_offset = even_cut(table.embedding_dim, count, i);
      block.columns = even_cut(table.embedding_dim, count, i + 1) - block.column_offset;
    }
    shards.push_back({block, ranks[i]});
  }
  return shards;
}

ShardingPlan to_plan(const Model& model, const Topology& topology, const Placement& placement) {
  ShardingPlan plan{.world_size = topology.world_size, .row_alignment = topology.row_alignment};
  const std::vector<TableRef> tables = list_tables(model);
  for (size_t t = 0; t < tables.size(); ++t) {
    TableSharding& entry = plan.tables.emplace_back(
        TableSharding{tables[t].module->path, tables[t].config->name, placement[t].sharding_type});
    const bool spills = placement[t].spills();
    for (const Shard& shard : placement[t].shards) {
      if (spills) entry.storage.push_back(shard.storage);
      entry.ranks.push_back(shard.rank);
      entry.shards.push_back(static_cast<const Block&>(shard));
    }
  }
  return plan;
}

Topology topology_for_plan(Topology topology, const ShardingPlan& plan) {
  int highest_rank = 0;
  for (const TableSharding& table : plan.tables) {
    for (const int rank : table.ranks) {
      if (rank < kMaxWorldSize) highest_rank = std::max(highest_rank, rank);
    }
  }
  const int world_size = plan.world_size != 0 ? plan.world_size : highest_rank + 1;
  topology = complete_topology(std::move(topology), world_size);
  const Topology planned = complete_topology({.row_alignment = plan.row_alignment});
  topology.row_alignment = std::max(topology.row_alignment, planned.row_alignment);
  return topology;
}

}  // namespace shardwright
