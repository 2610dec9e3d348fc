#include "shardwright/sharding/store/resident_weights.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "shardwright/core/error.h"
#include "shardwright/core/ties.h"
#include "shardwright/quant/cpu/pool_rows.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/quant/id_index_builder.h"
#include "shardwright/quant/row_codec.h"
#include "shardwright/quant/table_chunks.h"
#include "shardwright/sharding/store/arena_store.h"
#include "shardwright/sharding/store/gpu_loader.h"
#include "shardwright/sharding/store/gpu_ranks.h"

namespace shardwright {
namespace {

constexpr int64_t kRemappingChunk = TableReader::kRemappingChunk;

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
  if (config.id_map) {
    const bool is_in_place = held.front().device.type == DeviceType::kCpu;
    const Tensor index =
        is_in_place ? Tensor{held.front().id_index(config)} : build_id_index(reader);
    if (is_in_place) build_id_index(reader, IdIndex::at(index.view.data, config));
    for (const ResidentShard& part : std::span(held).subspan(is_in_place ? 1 : 0)) {
      cuda::copy_anywhere(index.view, part.id_index(config));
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

MutableTensorView ResidentShard::id_index(const TableConfig& table) const {
  return vector_at(layout.remapping_offset, ScalarType::kUInt8, id_index_bytes(table));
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

std::span<const float> ResidentTable::position_weights(size_t feature) const {
  const ResidentShard* const held = first_held();
  return held == nullptr ? std::span<float>() : held->position_weights(*table.config, feature);
}

const ResidentShard* ResidentTable::first_held() const {
  const auto held = std::ranges::find_if(shards, [](const ResidentShard& s) { return s.memory; });
  return held == shards.end() ? nullptr : &*held;
}

Tensor ResidentTable::id_index_on_host() const {
  const MutableTensorView own = first_held()->id_index(*table.config);
  if (own.device.type == DeviceType::kCpu) return {own};
  Tensor copy = Tensor::vector(own.type, own.rows());
  cuda::copy_anywhere(own, copy.view);
  return copy;
}

int64_t ResidentTable::count_misses() const {
  int64_t total = 0;
  for (const ResidentShard& part :
       table.config->id_map ? shards : std::span<const ResidentShard>()) {
    if (part.memory == nullptr) continue;
    const MutableTensorView counter =
        part.vector_at(part.layout.remapping_offset + int64_t{offsetof(IdIndexHeader, misses)},
                       ScalarType::kInt64, 1);
    uint64_t misses = 0;
    if (part.device.type == DeviceType::kCpu) {
      misses = std::atomic_ref(*counter.as<uint64_t>()).load(std::memory_order_relaxed);
    } else {
      cuda::copy_anywhere(counter, MutableTensorView::vector(reinterpret_cast<std::byte*>(&misses),
                                                             counter.type, 1));
    }
    total += static_cast<int64_t>(misses);
  }
  return total;
}

ResidentWeights::ResidentWeights(Model model, const Topology& topology, const Placement& placement,
                                 const WeightSource& source, const LoadOptions& options,
                                 const GpuOptions& gpu)
    : model_(std::make_shared<Model>(std::move(model))) {
  const std::vector<TableReader> readers = open_tables(*model_, source);
  state_data_types(*model_);
  std::vector<bool> has_remapping(readers.size());
  for (size_t t = 0; t < readers.size(); ++t) has_remapping[t] = readers[t].has_remapping();
  allocate(topology, placement, has_remapping, std::nullopt, gpu);
  fill(readers, options);
}

ResidentWeights::ResidentWeights(Model model, const Topology& topology, const Placement& placement,
                                 const std::vector<bool>& has_remapping, int rank,
                                 const GpuOptions& gpu)
    : model_(std::make_shared<Model>(std::move(model))) {
  allocate(topology, placement, has_remapping, rank, gpu);
}

void ResidentWeights::fill(std::span<const TableReader> readers, const LoadOptions& options) {
  require_tied_weights_equal(*model_, readers, options.executor);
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
  map_ = std::make_shared<const ShardMap>(
      map_shards(model_, topology, placement, has_remapping, !only_rank));
  const std::vector<Footprint> footprints = rank_footprints(*model_, topology, placement);
  for (const Footprint& rank : footprints) rank_bytes_.push_back(rank.table_bytes);
  if (topology.compute_device == DeviceType::kCuda) {
    gpus_ = std::make_shared<GpuRanks>(footprints, gpu, only_rank, topology.max_in_flight);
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
  const std::vector<size_t> owners = tie_owners(*model_);
  const std::vector<bool> shares = shares_rows(*model_, placement);
  for (const TableShards& placed : map_->tables) {
    const size_t t = tables_.size();
    ResidentTable& table =
        tables_.emplace_back(ResidentTable{placed.table, has_remapping[t], owners[t], shares[t]});
    for (const Shard& shard : placed.shards) {
      const ShardLayout layout =
          shard_layout(*placed.table.config, shard, topology.resident_row_alignment());
      table.shards.push_back({shard, layout, next[shard.rank], devices[shard.rank]});
      if (shares[t]) {
        table.shards.back().memory = tables_[owners[t]].shards[table.shards.size() - 1].memory;
      } else if (next[shard.rank] != nullptr) {
        next[shard.rank] += layout.total_bytes;
      }
    }
    add_stores(placed, table);
  }
  if (!gpus_) return;
  for (GpuRank& rank : gpus_->all()) rank.tasks.emplace(*this, rank.number, *rank.stream);
}

void ResidentWeights::add_stores(const TableShards& layout, ResidentTable& table) const {
  const TableConfig& config = *table.table.config;
  const bool is_row_wise = layout.shards.back().row_offset > 0;
  table.stores.resize(layout.sets.size());
  for (int32_t set = 0; set < std::ssize(layout.sets); ++set) {
    const ResidentShard& first = table.shards[layout.sets[set].first_shard];
    if (first.memory == nullptr) continue;
    ResidentColumns columns{
        {config.type(), config.rows(), first.shard.columns, first.layout.row_stride_bytes}};
    if (!is_row_wise) columns.segments = {{0, first.memory}};
    for (size_t s = 0; is_row_wise && s < table.shards.size(); ++s) {
      const ResidentShard& part = table.shards[s];
      columns.segments.push_back(
          {part.shard.row_offset, layout.set_of_shard[s] == set ? part.memory : nullptr});
    }
    cuda::Stream* const stream = gpus_ ? gpus_->at(first.shard.rank).stream.get() : nullptr;
    table.stores[set] = make_arena_store(std::move(columns), stream);
    if (table.mapper) continue;
    if (!config.id_map) {
      table.mapper = table.has_remapping ? make_pruning_mapper(first.remapping(config), stream)
                                         : make_identity_mapper();
    } else if (stream == nullptr) {
      table.mapper = make_raw_id_mapper(IdIndex::at(first.id_index(config).data, config));
    }
  }
}

void require_host_memory(int64_t bytes) {
  // Asking takes longer than loading a small model.
  if (bytes <= (int64_t{16} << 20) || bytes <= host_device().available_bytes()) return;
  fail(ErrorKind::kUnavailable, "the model's shards need {}, but this machine has {} available",
       format_bytes(bytes), format_bytes(host_device().available_bytes()));
}

}  // namespace shardwright
