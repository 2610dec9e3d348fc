#include "shardwright/core/footprint.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "shardwright/core/cache_layout.h"
#include "shardwright/core/id_index.h"
#include "shardwright/core/routing.h"
#include "shardwright/core/ties.h"

namespace shardwright {
namespace {

int64_t array_bytes(int64_t count, int64_t bytes_each) {
  return round_up(saturating_mul(count, bytes_each), kCacheLineBytes);
}

}  // namespace

ScalarType remapping_type(const TableConfig& table) {
  return table.rows() <= std::numeric_limits<int32_t>::max() ? ScalarType::kInt32
                                                             : ScalarType::kInt64;
}

int64_t shard_rows_bytes(const TableConfig& table, const Block& block, int64_t row_alignment) {
  return array_bytes(block.rows, round_up(row_bytes(table.type(), block.columns), row_alignment));
}

ShardLayout shard_layout(const TableConfig& table, const Block& block, int64_t row_alignment,
                         const ShardStorage& storage) {
  ShardLayout layout{round_up(row_bytes(table.type(), block.columns), row_alignment)};
  if (block.rows == 0) return layout;
  const int64_t ids = table.num_embeddings_post_pruning ? table.num_embeddings : 0;
  int64_t positions = 0;
  for (const int64_t length : table.max_feature_lengths) positions += length;

  layout.remapping_offset = storage.spills()
                                ? storage.cache_bytes / kCacheLineBytes * kCacheLineBytes
                                : shard_rows_bytes(table, block, row_alignment);
  layout.position_weights_offset = saturating_add(
      layout.remapping_offset,
      array_bytes(ids, element_bytes(remapping_type(table))) + id_index_bytes(table));
  layout.total_bytes =
      saturating_add(layout.position_weights_offset, array_bytes(positions, sizeof(float)));
  return layout;
}

int64_t shard_buffer_bytes(const TableConfig& table, ShardingType type, const Block& block,
                           const Topology& topology, int64_t batch_size, int replicas) {
  const bool local = topology.serving == Serving::kLocal;
  if (block.rows == 0 || (local && topology.compute_device == DeviceType::kCpu)) return 0;
  int callers = topology.serving == Serving::kPerRank ? topology.world_size : 1;
  int shares = 1;
  if (type == ShardingType::kReplicated && !local) {
    if (replicas == 0 || replicas == topology.world_size) return 0;
    callers = std::min(callers, topology.world_size - replicas);
    shares = replicas;
  }

  const double row_share = static_cast<double>(block.rows) / static_cast<double>(table.rows());
  double bytes = 0;
  for (size_t f = 0; f < table.feature_names.size(); ++f) {
    const ShardRouting routing = expected_routing(table, f, block, topology);
    const auto bags = static_cast<double>(ceil_div(table.bags_per_batch(f, batch_size), shares));
    const double ids =
        std::ceil(2 * table.pooling_factors[f] * bags * (routing.is_bucketized ? row_share : 1));
    const ExpectedMessage message = expected_message(routing, topology.serving, bags, ids, 1);
    bytes += message.request_bytes + message.response_bytes;
  }
  bytes *= static_cast<double>(callers) * topology.max_in_flight;
  return bytes < 0x1p62 ? static_cast<int64_t>(bytes) : kUnlimited;
}

Footprint& Footprint::operator+=(const Footprint& other) {
  table_bytes = saturating_add(table_bytes, other.table_bytes);
  buffer_bytes = saturating_add(buffer_bytes, other.buffer_bytes);
  cached_row_bytes = saturating_add(cached_row_bytes, other.cached_row_bytes);
  host_bytes = saturating_add(host_bytes, other.host_bytes);
  return *this;
}

Footprint shard_footprint(const TableConfig& table, ShardingType type, const Shard& shard,
                          const Topology& topology, int64_t batch_size, int replicas) {
  const int64_t alignment = topology.resident_row_alignment();
  const ShardLayout layout = shard_layout(table, shard, alignment, shard.storage);
  Footprint footprint{layout.total_bytes,
                      shard_buffer_bytes(table, type, shard, topology, batch_size, replicas)};
  const auto [spill, cache_bytes] = shard.storage;
  if (spill == Spill::kNone) return footprint;
  footprint.cached_row_bytes =
      CacheSizes(table, shard, alignment, spill).layout(cache_bytes).slots *
      layout.row_stride_bytes;
  if (spill == Spill::kHost) footprint.host_bytes = shard_rows_bytes(table, shard, alignment);
  return footprint;
}

std::vector<Footprint> rank_footprints(const Model& model, const Topology& topology,
                                       const Placement& placement) {
  std::vector<Footprint> ranks(topology.world_size);
  const std::vector<bool> shares = shares_rows(model, placement);
  const std::vector<TableRef> tables = list_tables(model);
  for (size_t t = 0; t < tables.size(); ++t) {
    for (const Shard& shard : placement[t].shards) {
      Footprint own =
          shard_footprint(*tables[t].config, placement[t].sharding_type, shard, topology,
                          model.batch_size, static_cast<int>(placement[t].shards.size()));
      if (shares[t]) own = {.buffer_bytes = own.buffer_bytes};
      ranks[shard.rank] += own;
    }
  }
  return ranks;
}

}  // namespace shardwright
