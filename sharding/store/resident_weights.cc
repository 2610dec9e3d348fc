#include "shardwright/sharding/store/resident_weights.h"

#include <algorithm>
#include <numeric>

#include "shardwright/core/error.h"
#include "shardwright/core/ties.h"
#include "shardwright/quant/cpu/pool_rows.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/quant/row_codec.h"
#include "shardwright/quant/table_chunks.h"
#include "shardwright/sharding/store/gpu_loader.h"
#include "shardwright/sharding/store/gpu_ranks.h"

namespace shardwright {
namespace {

constexpr int64_t kRemappingChunk = TableReader::kRemappingChunk;

// Replicas share a batch only if they are in one process.
std::vector<ColumnBlock> make_stripes(const ResidentTable& table, ShardingType type,
                                      bool shares_batch) {
  const TableConfig& config = *table.table.config;
  std::vector<ColumnBlock> stripes;
  for (const ResidentShard& part : table.shards) {
    if (part.shard.row_offset == 0) {
      ColumnBlock& stripe = stripes.emplace_back();
      stripe.resident = {config.type(), part.shard.columns, part.layout.row_stride_bytes};
      stripe.resident.id_count = table.has_remapping ? config.num_embeddings : config.rows();
      stripe.column_offset = part.shard.column_offset;
      if (type == ShardingType::kReplicated && shares_batch) {
        stripe.replica = static_cast<int>(stripes.size() - 1);
        stripe.replicas = static_cast<int>(table.shards.size());
      }
    }
    ColumnBlock& stripe = stripes.back();
    stripe.resident.segments.push_back({part.shard.row_offset, part.memory});
    stripe.ranks.push_back(part.shard.rank);
    if (table.has_remapping && part.memory != nullptr && !stripe.resident.remapping) {
      stripe.resident.remapping = part.remapping(config);
    }
  }
  return stripes;
}

void load_chunk(const TableReader& reader, const ResidentTable& table, int64_t begin, int64_t end) {
  const TableConfig& config = *table.table.config;
  std::optional<Tensor> rows;  // The chunk: a copy, or the first shard that has all of it.
  for (const ResidentShard& part : table.shards) {
    const int64_t first = std::max(begin, part.shard.row_offset);
    const int64_t count = std::min(end, part.shard.row_offset + part.shard.rows) - first;
    if (count <= 0 || part.memory == nullptr) continue;
    if (can_quantize_in_place(reader, part)) {
      if (first == part.shard.row_offset) quantize_in_place(reader, part);
      continue;
    }
    if (!rows && reader.is_float() && part.device.type == DeviceType::kCpu &&
        count == end - begin && part.shard.columns == config.embedding_dim) {
      rows = Tensor{part.rows(begin, count)};
      reader.quantize_into(begin, rows->view);
      continue;
    }
    if (!rows) rows = reader.read_rows(begin, end - begin);
    const DataType type = config.type();
    const TensorView own = rows->view.slice_rows(first - begin, count);
    if (part.device.type != DeviceType::kCpu) {
      upload_rows(type, own, first, part);
      continue;
    }
    copy_columns({type, part.shard.column_offset, 0, part.shard.columns}, own,
                 part.rows(first, count));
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
      cuda::copy_anywhere(map.view, part.remapping(config).slice_rows(id, count));
    }
  }
  for (size_t f = 0; f < config.max_feature_lengths.size(); ++f) {
    const std::vector<float> weights = reader.read_position_weights(f);
    for (const ResidentShard& part : held) {
      cuda::copy_anywhere(view_of(weights), part.position_weight_vector(config, f));
    }
  }
}

}  // namespace

MutableTensorView ResidentShard::rows(int64_t begin, int64_t count) const {
  const int64_t stride = layout.row_stride_bytes;
  return {memory + (begin - shard.row_offset) * stride,
          ScalarType::kUInt8,
          2,
          {count, stride},
          {stride, 1},
          device};
}

MutableTensorView ResidentShard::vector_at(int64_t offset_bytes, ScalarType type,
                                           int64_t size) const {
  return {memory + offset_bytes, type, 1, {size, 1}, {1, 1}, device};
}

MutableTensorView ResidentShard::remapping(const TableConfig& table) const {
  return vector_at(layout.remapping_offset, remapping_type(table), table.num_embeddings);
}

MutableTensorView ResidentShard::position_weight_vector(const TableConfig& table,
                                                        size_t feature) const {
  const std::span<float> weights = position_weights(table, feature);
  return vector_at(std::as_bytes(weights).data() - memory, ScalarType::kFloat32,
                   std::ssize(weights));
}

std::span<float> ResidentShard::position_weights(const TableConfig& table, size_t feature) const {
  auto* weights = reinterpret_cast<float*>(memory + layout.position_weights_offset);
  for (size_t f = 0; f < feature; ++f) weights += table.position_weight_count(f);
  return {weights, static_cast<size_t>(table.position_weight_count(feature))};
}

bool ColumnBlock::is_local() const {
  return std::ranges::all_of(resident.segments, [](const RowSegment& s) { return s.rows; });
}

std::span<const float> ResidentTable::position_weights(size_t feature) const {
  const auto held = std::ranges::find_if(shards, [](const ResidentShard& s) { return s.memory; });
  return held == shards.end() ? std::span<float>() : held->position_weights(*table.config, feature);
}

ResidentWeights::ResidentWeights(Model model, const Topology& topology, const Placement& placement,
                                 const WeightSource& source, const LoadOptions& options,
                                 const GpuOptions& gpu)
    : model_(std::move(model)) {
  const std::vector<TableReader> readers = open_tables(model_, source);
  state_data_types(model_);
  std::vector<bool> has_remapping(readers.size());
  for (size_t t = 0; t < readers.size(); ++t) has_remapping[t] = readers[t].has_remapping();
  allocate(topology, placement, has_remapping, std::nullopt, gpu);
  fill(readers, options);
}

ResidentWeights::ResidentWeights(Model model, const Topology& topology, const Placement& placement,
                                 const std::vector<bool>& has_remapping, int rank,
                                 const GpuOptions& gpu)
    : model_(std::move(model)) {
  allocate(topology, placement, has_remapping, rank, gpu);
}

void ResidentWeights::fill(std::span<const TableReader> readers, const LoadOptions& options) {
  require_tied_weights_equal(model_, readers, options.executor);
  TableChunks(readers).for_each(options.executor, options.progress, [&](const TableChunk& chunk) {
    if (tables_[chunk.table].shares_rows) return;
    if (chunk.first_row == 0) load_side_data(readers[chunk.table], tables_[chunk.table]);
    load_chunk(readers[chunk.table], tables_[chunk.table], chunk.first_row,
               chunk.first_row + chunk.rows);
  });
}

void ResidentWeights::allocate(const Topology& topology, const Placement& placement,
                               const std::vector<bool>& has_remapping, std::optional<int> only_rank,
                               const GpuOptions& gpu) {
  const std::vector<Footprint> footprints = rank_footprints(model_, topology, placement);
  for (const Footprint& rank : footprints) rank_bytes_.push_back(rank.table_bytes);
  if (topology.compute_device == DeviceType::kCuda) {
    gpus_ = std::make_shared<GpuRanks>(footprints, gpu, only_rank);
  } else {
    require_host_memory(only_rank ? rank_bytes_[*only_rank]
                                  : std::accumulate(rank_bytes_.begin(), rank_bytes_.end(),
                                                    int64_t{0}, saturating_add));
  }
  std::vector<std::byte*> next(rank_bytes_.size());
  std::vector<DeviceId> devices(rank_bytes_.size());
  for (int rank = 0; rank < topology.world_size; ++rank) {
    if (only_rank && rank != *only_rank) continue;
    Device& device = gpus_ ? gpus_->at(rank).gpu : host_device();
    const int64_t spare_bytes = gpus_ ? 0 : kRowOverreadBytes;
    next[rank] = arenas_.emplace_back(device.allocate(rank_bytes_[rank] + spare_bytes)).get();
    devices[rank] = device.id();
  }
  const std::vector<size_t> owners = tie_owners(model_);
  const std::vector<bool> shares = shares_rows(model_, placement);
  for (const TableRef ref : list_tables(model_)) {
    const size_t t = tables_.size();
    std::vector<Shard> shards = placement[t].shards;
    std::ranges::stable_sort(shards, {}, [](const Shard& shard) {
      return std::pair(shard.column_offset, shard.row_offset);
    });
    ResidentTable& table =
        tables_.emplace_back(ResidentTable{ref, has_remapping[t], owners[t], shares[t]});
    for (const Shard& shard : shards) {
      if (shard.rows == 0) continue;
      const ShardLayout layout =
          shard_layout(*ref.config, shard, topology.resident_row_alignment());
      table.shards.push_back({shard, layout, next[shard.rank], devices[shard.rank]});
      if (shares[t]) {
        table.shards.back().memory = tables_[owners[t]].shards[table.shards.size() - 1].memory;
      } else if (next[shard.rank] != nullptr) {
        next[shard.rank] += layout.total_bytes;
      }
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
