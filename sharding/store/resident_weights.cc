#include "shardwright/sharding/store/resident_weights.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "shardwright/core/error.h"
#include "shardwright/core/ties.h"
#include "shardwright/quant/cpu/pool_rows.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/quant/table_chunks.h"
#include "shardwright/sharding/store/arena_store.h"
#include "shardwright/sharding/store/checkpoint_files.h"
#include "shardwright/sharding/store/gpu_ranks.h"
#include "shardwright/sharding/store/host_store.h"
#include "shardwright/sharding/store/mixed_store.h"
#include "shardwright/sharding/store/table_loader.h"

namespace shardwright {
namespace {

bool maps_rows(const Topology& topology, const StoreOptions& options) {
  if (options.files.mmap && topology.compute_device != DeviceType::kCpu) {
    refuse("mmap is for shards on a CPU, but the topology's device is {}", topology.compute_device);
  }
  return options.files.mmap;
}

// A mapped shard has no rows in its arena, just like one that spills and has no cache. A GPU's
// cache has its slots apart, since only a whole allocation can be freed there.
ShardLayout layout_in_arena(const TableConfig& table, const Shard& shard, const Topology& topology,
                            bool is_mapped) {
  const int64_t alignment = topology.resident_row_alignment();
  ShardStorage storage = shard.storage;
  if (is_mapped && !storage.spills()) storage = {Spill::kDisk};
  if (storage.spill == Spill::kHost) {
    storage.cache_bytes =
        CacheSizes(table, shard, alignment, Spill::kHost).layout(storage.cache_bytes).slots_offset;
  }
  return shard_layout(table, shard, alignment, storage);
}

// What a load allocates.
std::vector<Footprint> starting_footprints(const Model& model, const Topology& topology,
                                           const Placement& placement,
                                           const StoreOptions& options) {
  std::vector<Footprint> ranks = rank_footprints(model, topology, placement);
  for (size_t rank = 0; rank < options.withheld_shares.size(); ++rank) {
    ranks[rank].table_bytes -= std::llround(options.withheld_shares[rank] *
                                            static_cast<double>(ranks[rank].cached_row_bytes));
  }
  return ranks;
}

std::vector<int64_t> arena_bytes(const Model& model, const Topology& topology,
                                 const Placement& placement, bool is_mapped) {
  std::vector<int64_t> ranks(topology.world_size);
  const std::vector<bool> shares = shares_rows(model, placement);
  const std::vector<TableRef> tables = list_tables(model);
  for (size_t t = 0; t < tables.size(); ++t) {
    for (const Shard& shard : shares[t] ? std::span<const Shard>() : placement[t].shards) {
      ranks[shard.rank] = saturating_add(
          ranks[shard.rank],
          layout_in_arena(*tables[t].config, shard, topology, is_mapped).total_bytes);
    }
  }
  return ranks;
}

std::shared_ptr<ShardStore> store_of_set(const ResidentTable& table, const TableShards& layout,
                                         int32_t set, cuda::Stream* stream) {
  const ResidentShard& first = table.shards[layout.sets[set].first_shard];
  const bool is_row_wise = layout.shards.back().row_offset > 0;
  ResidentColumns columns{first.shape(*table.table.config)};
  if (!is_row_wise) {
    columns.segments = {{0, first.row_memory}};
    return first.store ? first.store : make_arena_store(std::move(columns), stream);
  }
  if (first.store && std::ranges::count(layout.set_of_shard, set) == 1) return first.store;
  std::vector<StoredRange> ranges;
  for (size_t s = 0; s < table.shards.size(); ++s) {
    const ResidentShard& part = table.shards[s];
    const bool is_own = layout.set_of_shard[s] == set;
    columns.segments.push_back({part.shard.row_offset, is_own ? part.row_memory : nullptr});
    ranges.push_back({part.shard.row_offset, is_own ? part.store : nullptr});
  }
  std::shared_ptr<ShardStore> arena = make_arena_store(std::move(columns), stream);
  if (std::ranges::none_of(ranges, [](const StoredRange& range) { return range.store != nullptr; }))
    return arena;
  for (StoredRange& range : ranges) {
    if (!range.store) range.store = arena;
  }
  return make_mixed_store(std::move(ranges));
}

}  // namespace

MutableTensorView ResidentShard::rows(int64_t begin, int64_t count) const {
  const int64_t stride = layout.row_stride_bytes;
  return {row_memory + (begin - shard.row_offset) * stride,
          ScalarType::kUInt8,
          2,
          {count, stride},
          {stride, 1},
          row_device()};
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

void ResidentTable::add_to(TableStats& stats) const {
  stats.missed_ids += count_misses();
  if (shares_rows) return;
  for (const ResidentShard& part : shards) {
    if (part.memory != nullptr) stats.bytes += part.layout.total_bytes;
  }
  for (const std::shared_ptr<ShardStore>& store : stores) {
    if (store) store->add_to(stats);
  }
}

std::vector<int64_t> host_bytes_to_load(const Model& model, const Topology& topology,
                                        const Placement& placement, const StoreOptions& options) {
  const std::vector<Footprint> footprints =
      starting_footprints(model, topology, placement, options);
  const bool is_mapped = maps_rows(topology, options);
  std::vector<int64_t> bytes = arena_bytes(model, topology, placement, is_mapped);
  for (int rank = 0; rank < topology.world_size; ++rank) {
    const Footprint& own = footprints[rank];
    bytes[rank] = topology.compute_device == DeviceType::kCpu
                      ? std::min(bytes[rank], own.table_bytes)
                      : own.host_bytes;
  }
  return bytes;
}

ResidentWeights::ResidentWeights(Model model, const Topology& topology, const Placement& placement,
                                 const WeightSource& source, const LoadOptions& options,
                                 const StoreOptions& stores)
    : model_(std::make_shared<Model>(std::move(model))) {
  const std::vector<TableReader> readers = open_tables(*model_, source);
  state_data_types(*model_);
  std::vector<bool> has_remapping(readers.size());
  for (size_t t = 0; t < readers.size(); ++t) has_remapping[t] = readers[t].has_remapping();
  allocate(topology, placement, has_remapping, std::nullopt, stores);
  fill(readers, options);
}

ResidentWeights::ResidentWeights(Model model, const Topology& topology, const Placement& placement,
                                 const std::vector<bool>& has_remapping, int rank,
                                 const StoreOptions& stores)
    : model_(std::make_shared<Model>(std::move(model))) {
  allocate(topology, placement, has_remapping, rank, stores);
}

ResidentWeights::~ResidentWeights() = default;

void ResidentWeights::fill(std::span<const TableReader> readers, const LoadOptions& options) {
  if (reads_files_) open_files(readers);
  require_tied_weights_equal(*model_, readers, options.executor);
  TableChunks(readers).for_each(options.executor, options.progress, [&](const TableChunk& chunk) {
    if (tables_[chunk.table].shares_rows) return;
    if (chunk.first_row == 0) load_side_data(readers[chunk.table], tables_[chunk.table]);
    load_chunk(readers[chunk.table], tables_[chunk.table], chunk.first_row,
               chunk.first_row + chunk.rows);
  });
  if (files_) files_->start_check();
}

void ResidentWeights::allocate(const Topology& topology, const Placement& placement,
                               const std::vector<bool>& has_remapping, std::optional<int> only_rank,
                               const StoreOptions& options) {
  map_ = std::make_shared<const ShardMap>(
      map_shards(model_, topology, placement, has_remapping, !only_rank));
  withheld_shares_ = options.withheld_shares;
  withheld_shares_.resize(topology.world_size);
  is_mapped_ = maps_rows(topology, options);
  reads_files_ = shardwright::reads_files(topology, placement, options.files);
  if (reads_files_) files_ = std::make_unique<CheckpointFiles>(options.files, model_);
  rank_bytes_ = arena_bytes(*model_, topology, placement, is_mapped_);
  if (topology.compute_device == DeviceType::kCuda) {
    gpus_ = std::make_shared<GpuRanks>(starting_footprints(*model_, topology, placement, options),
                                       options.gpu, only_rank, topology.max_in_flight);
  }
  const std::vector<int64_t> on_host = host_bytes_to_load(*model_, topology, placement, options);
  require_host_memory(
      only_rank ? on_host[*only_rank]
                : std::accumulate(on_host.begin(), on_host.end(), int64_t{0}, saturating_add));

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
    if (shares[t]) table.shards = tables_[owners[t]].shards;
    for (const Shard& shard : shares[t] ? std::span<const Shard>() : placed.shards) {
      const ShardLayout layout = layout_in_arena(*placed.table.config, shard, topology, is_mapped_);
      table.shards.push_back({shard, layout, next[shard.rank], devices[shard.rank]});
      if (next[shard.rank] == nullptr) continue;
      next[shard.rank] += layout.total_bytes;
      place_rows(*placed.table.config, topology, table.shards.back());
    }
    if (!reads_files_) add_stores(t);
  }
  if (!gpus_) return;
  std::ranges::transform(rank_footprints(*model_, topology, placement), rank_bytes_.begin(),
                         &Footprint::table_bytes);
  for (GpuRank& rank : gpus_->all()) rank.tasks.emplace(*this, rank.number, *rank.stream);
}

void ResidentWeights::place_rows(const TableConfig& config, const Topology& topology,
                                 ResidentShard& part) {
  const auto [spill, cache_bytes] = part.shard.storage;
  if (spill == Spill::kNone) {
    if (!is_mapped_) part.row_memory = part.memory;
    return;
  }
  const int64_t alignment = topology.resident_row_alignment();
  part.cache = CacheSizes(config, part.shard, alignment, spill).layout(cache_bytes);
  if (spill == Spill::kDisk) return;
  GpuRank& rank = gpus_->at(part.shard.rank);
  part.row_memory =
      pinned_
          .emplace_back(rank.gpu.allocate_mapped(shard_rows_bytes(config, part.shard, alignment)))
          .get();
  part.store = make_host_store(part.shape(config), part, rank,
                               part.cached_row_bytes(withheld_shares_[part.shard.rank]));
}

void ResidentWeights::open_files(std::span<const TableReader> readers) {
  for (size_t t = 0; t < tables_.size(); ++t) {
    ResidentTable& table = tables_[t];
    if (table.shares_rows) table.shards = tables_[table.tie_owner].shards;
    for (ResidentShard& part : table.shards) {
      if (part.memory == nullptr || part.row_memory != nullptr || part.store) continue;
      if (part.shard.storage.spills()) {
        const std::shared_ptr<DiskStore> store = files_->open_on_disk(readers[t], part);
        part.on_disk = store.get();
        part.store = store;
        store->give_up_cache(part.cached_row_bytes(withheld_shares_[part.shard.rank]));
      } else {
        part.store = files_->open_mapped(readers[t], table.table, part);
      }
    }
    add_stores(t);
  }
}

void ResidentWeights::add_stores(size_t t) {
  const TableShards& layout = map_->tables[t];
  ResidentTable& table = tables_[t];
  const TableConfig& config = *table.table.config;
  table.stores.resize(layout.sets.size());
  for (int32_t set = 0; set < std::ssize(layout.sets); ++set) {
    const ResidentShard& first = table.shards[layout.sets[set].first_shard];
    if (first.memory == nullptr) continue;
    cuda::Stream* const stream = gpus_ ? gpus_->at(first.shard.rank).stream.get() : nullptr;
    table.stores[set] = store_of_set(table, layout, set, stream);
    if (table.mapper) continue;
    if (!config.id_map) {
      table.mapper = table.has_remapping ? make_pruning_mapper(first.remapping(config), stream)
                                         : make_identity_mapper();
    } else if (stream == nullptr) {
      table.mapper = make_raw_id_mapper(IdIndex::at(first.id_index(config).data, config));
    }
  }
}

void ResidentWeights::resize_caches(std::span<const double> shares, CacheChange change) const {
  for (const ResidentTable& table : tables_) {
    for (const ResidentShard& part : table.shards) {
      const int64_t bytes = part.cached_row_bytes(shares[part.shard.rank]);
      if (bytes == 0 || table.shares_rows) continue;
      try {
        part.store->give_up_cache(change == CacheChange::kGiveUp ? bytes : -bytes);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its rows are still on the host.
      }
    }
  }
}

void ResidentWeights::describe_reader(ServingStats& stats) const {
  const DiskIo* const disk = files_ ? files_->disk() : nullptr;
  if (disk == nullptr) return;
  stats.disk_reader = name_of(disk->reader());
  stats.direct_io = disk->is_direct();
}

bool reads_files(const Topology& topology, const Placement& placement, const FileOptions& options) {
  return topology.compute_device == DeviceType::kCpu &&
         (options.mmap || std::ranges::any_of(placement, &TablePlacement::spills));
}

void require_host_memory(int64_t bytes) {
  // Asking takes longer than loading a small model.
  if (bytes <= (int64_t{16} << 20) || bytes <= host_device().available_bytes()) return;
  fail(ErrorKind::kUnavailable,
       "the model's shards need {}, but this machine has {} available; a quantized checkpoint can "
       "stay on disk, with mmap, or with spill and less memory",
       format_bytes(bytes), format_bytes(host_device().available_bytes()));
}

}  // namespace shardwright
