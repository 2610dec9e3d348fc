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

// Replicas share a batch only if they are in one process.
std::vector<Stripe> make_stripes(const ResidentTable& table, ShardingType type, bool shares_batch) {
  const TableConfig& config = *table.table.config;
  std::vector<Stripe> stripes;
  for (const ResidentShard& part : table.shards) {
    if (part.shard.row_offset == 0) {
      Stripe& stripe = stripes.emplace_back();
      stripe.resident = {config.type(), part.shard.columns, part.layout.row_stride_bytes};
      stripe.resident.id_count = table.has_remapping ? config.num_embeddings : config.rows();
      stripe.column_offset = part.shard.column_offset;
      if (type == ShardingType::kReplicated && shares_batch) {
        stripe.replica = static_cast<int>(stripes.size() - 1);
        stripe.replicas = static_cast<int>(table.shards.size());
      }
    }
    Stripe& stripe = stripes.back();
    stripe.resident.segments.push_back({part.shard.row_offset, part.memory});
    stripe.ranks.push_back(part.shard.rank);
    if (table.has_remapping && part.memory != nullptr && !stripe.resident.remapping) {
      stripe.resident.remapping = part.remapping(config);
    }
  }
  return stripes;
}

void load_chunk(const TableReader& reader, const ResidentTable& table, int64_t begin, int64_t end) {
  std::optional<Tensor> rows;
  for (const ResidentShard& part : table.shards) {
    const int64_t first = std::max(begin, part.shard.row_offset);
    const int64_t count = std::min(end, part.shard.row_offset + part.shard.rows) - first;
    if (count <= 0 || part.memory == nullptr) continue;
    if (!rows) rows = reader.read_rows(begin, end - begin);
    copy_columns({table.table.config->type(), part.shard.column_offset, 0, part.shard.columns},
                 rows->view.slice_rows(first - begin, count), part.rows(first, count));
  }
}

void load_side_data(const TableReader& reader, const ResidentTable& table) {
  const TableConfig& config = *table.table.config;
  std::vector<ResidentShard> held = table.shards;
  std::erase_if(held, [](const ResidentShard& part) { return part.memory == nullptr; });
  if (held.empty()) return;
  for (int64_t id = 0; table.has_remapping && id < config.num_embeddings; id += kRemappingChunk) {
    const int64_t count = std::min(kRemappingChunk, config.num_embeddings - id);
    const Tensor map = reader.read_remapping(id, count);
    for (const ResidentShard& part : held) {
      copy_elements(map.view, part.remapping(config).slice_rows(id, count));
    }
  }
  for (size_t f = 0; f < config.max_feature_lengths.size(); ++f) {
    const std::vector<float> weights = reader.read_position_weights(f);
    for (const ResidentShard& part : held) {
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

bool Stripe::is_at_hand() const {
  return std::ranges::all_of(resident.segments, [](const RowSegment& s) { return s.rows; });
}

std::span<const float> ResidentTable::position_weights(size_t feature) const {
  const auto held = std::ranges::find_if(shards, [](const ResidentShard& s) { return s.memory; });
  return held == shards.end() ? std::span<float>() : held->position_weights(*table.config, feature);
}

ResidentWeights::ResidentWeights(Model model, const Topology& topology, const Placement& placement,
                                 const WeightSource& source, const LoadOptions& options)
    : model_(std::move(model)) {
  const std::vector<TableReader> readers = open_tables(model_, source);
  state_data_types(model_);
  std::vector<bool> has_remapping(readers.size());
  for (size_t t = 0; t < readers.size(); ++t) has_remapping[t] = readers[t].has_remapping();
  allocate(topology, placement, has_remapping, std::nullopt);
  fill(readers, options);
}

ResidentWeights::ResidentWeights(Model model, const Topology& topology, const Placement& placement,
                                 const std::vector<bool>& has_remapping, int rank)
    : model_(std::move(model)) {
  allocate(topology, placement, has_remapping, rank);
}

void ResidentWeights::fill(std::span<const TableReader> readers, const LoadOptions& options) {
  TableChunks(readers).for_each(options.executor, options.progress, [&](const TableChunk& chunk) {
    if (chunk.first_row == 0) load_side_data(readers[chunk.table], tables_[chunk.table]);
    load_chunk(readers[chunk.table], tables_[chunk.table], chunk.first_row,
               chunk.first_row + chunk.rows);
  });
}

void ResidentWeights::allocate(const Topology& topology, const Placement& placement,
                               const std::vector<bool>& has_remapping,
                               std::optional<int> only_rank) {
  for (const Footprint& rank : rank_footprints(model_, topology, placement)) {
    rank_bytes_.push_back(rank.table_bytes);
  }
  require_host_memory(only_rank ? rank_bytes_[*only_rank]
                                : std::accumulate(rank_bytes_.begin(), rank_bytes_.end(),
                                                  int64_t{0}, saturating_add));
  std::vector<std::byte*> next(rank_bytes_.size());
  for (int rank = 0; rank < topology.world_size; ++rank) {
    if (only_rank && rank != *only_rank) continue;
    next[rank] =
        arenas_.emplace_back(host_device().allocate(rank_bytes_[rank] + kRowOverreadBytes)).get();
  }
  for (const TableRef ref : list_tables(model_)) {
    const size_t t = tables_.size();
    std::vector<Shard> shards = placement[t].shards;
    std::ranges::stable_sort(shards, {}, [](const Shard& shard) {
      return std::pair(shard.column_offset, shard.row_offset);
    });
    ResidentTable& table = tables_.emplace_back(ResidentTable{ref, has_remapping[t]});
    for (const Shard& shard : shards) {
      if (shard.rows == 0) continue;
      const ShardLayout layout =
          shard_layout(*ref.config, shard, topology.resident_row_alignment());
      table.shards.push_back({shard, layout, next[shard.rank]});
      if (next[shard.rank] != nullptr) next[shard.rank] += layout.total_bytes;
    }
    table.stripes = make_stripes(table, placement[t].sharding_type, !only_rank);
  }
}

void require_host_memory(int64_t bytes) {
  // Asking takes longer than loading a small model.
  if (bytes <= (int64_t{16} << 20) || bytes <= host_device().available_bytes()) return;
  fail(ErrorKind::kUnavailable, "the model's shards need {}, but this machine has {} available",
       format_bytes(bytes), format_bytes(host_device().available_bytes()));
}

}  // namespace shardwright
