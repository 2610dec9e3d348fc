#include "shardwright/core/footprint.h"

#include <cmath>
#include <limits>

#include "shardwright/core/ties.h"

namespace shardwright {
namespace {

constexpr int kIdBytes = sizeof(int64_t);

int64_t array_bytes(int64_t count, int64_t bytes_each) {
  return round_up(saturating_mul(count, bytes_each), kCacheLineBytes);
}

}  // namespace

ScalarType remapping_type(const TableConfig& table) {
  return table.rows() <= std::numeric_limits<int32_t>::max() ? ScalarType::kInt32
                                                             : ScalarType::kInt64;
}

ShardLayout shard_layout(const TableConfig& table, const Block& block, int64_t row_alignment) {
  ShardLayout layout{round_up(row_bytes(table.type(), block.columns), row_alignment)};
  if (block.rows == 0) return layout;
  const int64_t ids = table.num_embeddings_post_pruning ? table.num_embeddings : 0;
  int64_t positions = 0;
  for (const int64_t length : table.max_feature_lengths) positions += length;

  layout.remapping_offset = array_bytes(block.rows, layout.row_stride_bytes);
  layout.position_weights_offset = saturating_add(
      layout.remapping_offset, array_bytes(ids, element_bytes(remapping_type(table))));
  layout.total_bytes =
      saturating_add(layout.position_weights_offset, array_bytes(positions, sizeof(float)));
  return layout;
}

int64_t shard_buffer_bytes(const TableConfig& table, ShardingType type, const Block& block,
                           const Topology& topology, int64_t batch_size) {
  const bool local = topology.serving == Serving::kLocal;
  const bool in_place =
      local ? topology.compute_device == DeviceType::kCpu : type == ShardingType::kReplicated;
  if (in_place || block.rows == 0) return 0;

  const double share = static_cast<double>(block.rows) / static_cast<double>(table.rows());
  // Partial sums travel in fp32, whatever the output's type.
  const bool partial = share < 1 && table.pooling != Pooling::kNone;
  const auto output_row_bytes = static_cast<double>(
      block.columns * element_bytes(partial ? ScalarType::kFloat32 : topology.output_dtype));
  double bytes = 0;
  for (size_t f = 0; f < table.feature_names.size(); ++f) {
    const auto bags = static_cast<double>(table.bags_per_batch(f, batch_size));
    const double ids = std::ceil(2 * table.pooling_factors[f] * bags * share);
    const bool weighted = table.is_weighted || table.position_weight_count(f) > 0;
    if (topology.serving != Serving::kSameBatch) {
      bytes += ids * (kIdBytes + (weighted ? 4 : 0)) + bags * kIdBytes;
    }
    bytes += (table.pooling == Pooling::kNone ? ids : bags) * output_row_bytes;
  }
  bytes *= topology.serving == Serving::kPerRank ? topology.world_size : 1;
  bytes *= topology.max_in_flight;
  return bytes < 0x1p62 ? static_cast<int64_t>(bytes) : kUnlimited;
}

Footprint& Footprint::operator+=(const Footprint& other) {
  table_bytes = saturating_add(table_bytes, other.table_bytes);
  buffer_bytes = saturating_add(buffer_bytes, other.buffer_bytes);
  return *this;
}

Footprint shard_footprint(const TableConfig& table, ShardingType type, const Block& block,
                          const Topology& topology, int64_t batch_size) {
  return {shard_layout(table, block, topology.resident_row_alignment()).total_bytes,
          shard_buffer_bytes(table, type, block, topology, batch_size)};
}

std::vector<Footprint> rank_footprints(const Model& model, const Topology& topology,
                                       const Placement& placement) {
  std::vector<Footprint> ranks(topology.world_size);
  const std::vector<bool> shares = shares_rows(model, placement);
  const std::vector<TableRef> tables = list_tables(model);
  for (size_t t = 0; t < tables.size(); ++t) {
    for (const Shard& shard : placement[t].shards) {
      Footprint own = shard_footprint(*tables[t].config, placement[t].sharding_type, shard,
                                      topology, model.batch_size);
      if (shares[t]) own.table_bytes = 0;
      ranks[shard.rank] += own;
    }
  }
  return ranks;
}

}  // namespace shardwright
