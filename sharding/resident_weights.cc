#include "shardwright/sharding/resident_weights.h"

#include <algorithm>
#include <numeric>

#include "shardwright/core/error.h"
#include "shardwright/quant/cpu/pool_rows.h"
#include "shardwright/quant/row_codec.h"
#include "shardwright/quant/table_chunks.h"

namespace shardwright {
namespace {

constexpr int64_t kRemappingChunk = TableReader::kRemappingChunk;

std::vector<Stripe> make_stripes(const ResidentTable& table, ShardingType type) {
  const TableConfig& config = *table.table.config;
  std::vector<Stripe> stripes;
  for (const ResidentShard& part : table.shards) {
    if (part.shard.row_offset == 0) {
      Stripe& stripe = stripes.emplace_back();
      stripe.resident = {config.type(), part.shard.columns, part.layout.row_stride_bytes};
      stripe.resident.id_count = table.has_remapping ? config.num_embeddings : config.rows();
      if (table.has_remapping) stripe.resident.remapping = part.remapping(config);
      stripe.column_offset = part.shard.column_offset;
      if (type == ShardingType::kReplicated) {
        stripe.replica = static_cast<int>(stripes.size() - 1);
        stripe.replicas = static_cast<int>(table.shards.size());
      }
    }
    stripes.back().resident.segments.push_back({part.shard.row_offset, part.memory});
  }
  return stripes;
}

void load_chunk(const TableReader& reader, const ResidentTable& table, int64_t begin, int64_t end) {
  const Tensor rows = reader.read_rows(begin, end - begin);
  for (const ResidentShard& part : table.shards) {
    const int64_t first = std::max(begin, part.shard.row_offset);
    const int64_t count = std::min(end, part.shard.row_offset + part.shard.rows) - first;
    if (count <= 0) continue;
    copy_columns({table.table.config->type(), part.shard.column_offset, 0, part.shard.columns},
                 rows.view.slice_rows(first - begin, count), part.rows(first, count));
  }
}

void load_side_data(const TableReader& reader, const ResidentTable& table) {
  const TableConfig& config = *table.table.config;
  for (int64_t id = 0; table.has_remapping && id < config.num_embeddings; id += kRemappingChunk) {
    const int64_t count = std::min(kRemappingChunk, config.num_embeddings - id);
    const Tensor map = reader.read_remapping(id, count);
    for (const ResidentShard& part : table.shards) {
      copy_elements(map.view, part.remapping(config).slice_rows(id, count));
    }
  }
  for (size_t f = 0; f < config.max_feature_lengths.size(); ++f) {
    const std::vector<float> weights = reader.read_position_weights(f);
    for (const ResidentShard& part : table.shards) {
      std::ranges::copy(weights, part.position_weights(config, f).begin());
    }
  }
}

}  // namespace

MutableTensorView ResidentShard::rows(int64_t begin, int64_t count) const {
  return MutableTensorView::matrix(memory, ScalarType::kUInt8, shard.rows, layout.row_stride_bytes)
      .slice_rows(begin - shard.row_offset, count);
}

MutableTensorView ResidentShard::remapping(const TableConfig& table) const {
  return MutableTensorView::vector(memory + layout.remapping_offset, remapping_type(table),
                                   table.num_embeddings);
}

std::span<float> ResidentShard::position_weights(const TableConfig& table, size_t feature) const {
  auto* weights = reinterpret_cast<float*>(memory + layout.position_weights_offset);
  for (size_t f = 0; f < feature; ++f) weights += table.position_weight_count(f);
  return {weights, static_cast<size_t>(table.position_weight_count(feature))};
}

ResidentWeights::ResidentWeights(Model model, const Topology& topology, const Placement& placement,
                                 const WeightSource& source, const LoadOptions& options)
    : model_(std::move(model)) {
  const std::vector<TableReader> readers = open_tables(model_, source);
  state_data_types(model_);
  allocate(topology, placement);
  for (size_t t = 0; t < tables_.size(); ++t) {
    tables_[t].has_remapping = readers[t].has_remapping();
    tables_[t].stripes = make_stripes(tables_[t], placement[t].sharding_type);
  }
  TableChunks(readers).for_each(options.executor, options.progress, [&](const TableChunk& chunk) {
    if (chunk.first_row == 0) load_side_data(readers[chunk.table], tables_[chunk.table]);
    load_chunk(readers[chunk.table], tables_[chunk.table], chunk.first_row,
               chunk.first_row + chunk.rows);
  });
}

void ResidentWeights::allocate(const Topology& topology, const Placement& placement) {
  for (const Footprint& rank : rank_footprints(model_, topology, placement)) {
    rank_bytes_.push_back(rank.table_bytes);
  }
  Device& device = host_device();
  const int64_t needed =
      std::accumulate(rank_bytes_.begin(), rank_bytes_.end(), int64_t{0}, saturating_add);
  // Asking takes longer than loading a small model.
  if (needed > (int64_t{16} << 20) && needed > device.available_bytes()) {
    fail(ErrorKind::kUnavailable, "the model's shards need {}, but this machine has {} available",
         format_bytes(needed), format_bytes(device.available_bytes()));
  }
  std::vector<std::byte*> next;
  next.reserve(rank_bytes_.size());
  for (const int64_t bytes : rank_bytes_) {
    next.push_back(arenas_.emplace_back(device.allocate(bytes + kRowOverreadBytes)).get());
  }
  for (const TableRef ref : list_tables(model_)) {
    std::vector<Shard> shards = placement[tables_.size()].shards;
    std::ranges::stable_sort(shards, {}, [](const Shard& shard) {
      return std::pair(shard.column_offset, shard.row_offset);
    });
    ResidentTable& table = tables_.emplace_back(ResidentTable{ref});
    for (const Shard& shard : shards) {
      if (shard.rows == 0) continue;
      const ShardLayout layout =
          shard_layout(*ref.config, shard, topology.resident_row_alignment());
      table.shards.push_back({shard, layout, next[shard.rank]});
      next[shard.rank] += layout.total_bytes;
    }
  }
}

}  // namespace shardwright
