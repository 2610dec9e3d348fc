#include "shardwright/core/plan.h"

#include <algorithm>
#include <cmath>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/limits.h"

namespace shardwright {
namespace {

double common_values(const Block& a, const Block& b) {
  const int64_t rows =
      std::min(a.row_offset + a.rows, b.row_offset + b.rows) - std::max(a.row_offset, b.row_offset);
  const int64_t columns = std::min(a.column_offset + a.columns, b.column_offset + b.columns) -
                          std::max(a.column_offset, b.column_offset);
  return rows > 0 && columns > 0 ? static_cast<double>(rows) * static_cast<double>(columns) : 0;
}

}  // namespace

bool TablePlacement::spills() const {
  return std::ranges::any_of(shards, &ShardStorage::spills, &Shard::storage);
}

Block whole_block(const TableConfig& table) {
  return {.rows = table.rows(), .columns = table.embedding_dim};
}

int64_t loaded_bytes(const TablePlacement& before, const TablePlacement& now, int64_t bytes) {
  std::vector<Shard> held = before.shards;
  std::ranges::sort(held, {}, &Shard::rank);
  double values = 0;
  double kept = 0;
  for (const Shard& shard : now.shards) {
    values += common_values(shard, shard);
    for (const Shard& old : std::ranges::equal_range(held, shard.rank, {}, &Shard::rank)) {
      if (old.storage.spill == shard.storage.spill) kept += common_values(shard, old);
    }
  }
  const double loaded = kept < values ? static_cast<double>(bytes) * (1 - kept / values) : 0;
  return loaded < 0x1p63 ? std::min<int64_t>(std::llround(loaded), bytes) : bytes;
}

std::vector<Shard> even_shards(const TableConfig& table, ShardingType type,
                               std::span<const int> ranks) {
  const int64_t count = std::ssize(ranks);
  std::vector<Shard> shards;
  shards.reserve(ranks.size());
  for (int64_t i = 0; i < count; ++i) {
    Block block = whole_block(table);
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

Topology recorded_topology(Topology topology) {
  if (topology.local_world_size == topology.world_size) topology.local_world_size = 0;
  std::vector<int64_t>& sizes = topology.memory_bytes;
  if (std::ranges::adjacent_find(sizes, std::not_equal_to()) == sizes.end())
    sizes.resize(std::min<size_t>(sizes.size(), 1));
  topology.world_size = 0;
  return topology;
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
