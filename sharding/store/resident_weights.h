// A model's shards as one process holds them: one arena per rank, laid out by core/footprint.h, and
// the stores of the rows that lie elsewhere.

#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "shardwright/core/cache_layout.h"
#include "shardwright/core/executor.h"
#include "shardwright/core/footprint.h"
#include "shardwright/core/model.h"
#include "shardwright/core/plan.h"
#include "shardwright/core/progress.h"
#include "shardwright/core/shard_map.h"
#include "shardwright/core/weight_source.h"
#include "shardwright/quant/table_reader.h"
#include "shardwright/sharding/store/id_mapper.h"
#include "shardwright/sharding/store/shard_store.h"
#include "shardwright/sharding/types/runtime_options.h"
#include "shardwright/sharding/types/stats.h"

namespace shardwright {

class CheckpointFiles;
class DiskStore;
class GpuRanks;

// A shard that has rows, and its place in an arena.
struct ResidentShard {
  Shard shard;
  ShardLayout layout;
  std::byte* memory = nullptr;  // Null if another process holds it.
  DeviceId device;
  // In the arena, or in pinned memory if it spills to the host. Null if they stay in the
  // checkpoint.
  std::byte* row_memory = nullptr;
  CacheLayout cache;                   // If it spills.
  std::shared_ptr<ShardStore> store;   // Its own, if its rows are not in the arena.
  const DiskStore* on_disk = nullptr;  // That store, if it spills to disk.

  int64_t cached_row_bytes(double share) const {
    return static_cast<int64_t>(std::ceil(share * static_cast<double>(cache.slots))) *
           layout.row_stride_bytes;
  }
  DeviceId row_device() const { return shard.storage.spills() ? DeviceId{} : device; }
  StoredShape shape(const TableConfig& table) const {
    return {table.type(), table.rows(), shard.columns, layout.row_stride_bytes};
  }

  // uint8 stored rows of row_memory, by the table's own row numbers.
  MutableTensorView rows(int64_t begin, int64_t count) const;
  MutableTensorView remapping(const TableConfig& table) const;
  MutableTensorView id_index(const TableConfig& table) const;  // Its bytes.
  std::span<float> position_weights(const TableConfig& table, size_t feature) const;
  MutableTensorView position_weight_vector(const TableConfig& table, size_t feature) const;
  MutableTensorView vector_at(int64_t offset_bytes, ScalarType type, int64_t size) const;
};

struct ResidentTable {
  TableRef table;
  bool has_remapping = false;
  size_t tie_owner = 0;      // As tie_owners() gives it.
  bool shares_rows = false;  // Its shards' memory is that table's, and is filled as that one's.
  std::vector<ResidentShard> shards;  // Beside TableShards::shards.
  // Beside TableShards::sets, and null for a set that another process holds.
  std::vector<std::shared_ptr<ShardStore>> stores;
  std::unique_ptr<IdMapper>
      mapper;  // Null if this process holds no shard of the table, or its id map lies on a GPU.

  // Empty if the feature has none, or this process holds no shard of the table.
  std::span<const float> position_weights(size_t feature) const;
  // Null if this process holds none.
  const ResidentShard* first_held() const;
  // The bytes of that shard's index, or a copy of them if it lies on a GPU.
  Tensor id_index_on_host() const;
  // The ids that its shards here have not found in their id map.
  int64_t count_misses() const;
  // Adds what its shards here hold and have counted.
  void add_to(TableStats& stats) const;
};

struct StoreOptions {
  GpuOptions gpu;
  FileOptions files;
  // By rank, or empty: the share of each row cache that starts as given up (reload_room.h).
  std::vector<double> withheld_shares;
};

enum class CacheChange { kGiveUp, kTakeBack };

// By rank: the host memory that a load needs.
std::vector<int64_t> host_bytes_to_load(const Model& model, const Topology& topology,
                                        const Placement& placement, const StoreOptions& options);

// Once it is built, only its rows and the ids of keys maps change, and only by row_update.h.
class ResidentWeights {
 public:
  struct LoadOptions {
    Executor& executor;
    ProgressCallback progress;
  };

  // `placement` has passed the validator. Reads each table once, in bounded chunks, quantizing it
  // if it is in float. Wrong shapes and too little memory are refused before anything is allocated.
  ResidentWeights(Model model, const Topology& topology, const Placement& placement,
                  const WeightSource& source, const LoadOptions& options,
                  const StoreOptions& stores = {});

  // Room for the shards of one rank, to be filled before it is shared. `model` states its types.
  ResidentWeights(Model model, const Topology& topology, const Placement& placement,
                  const std::vector<bool>& has_remapping, int rank,
                  const StoreOptions& stores = {});
  // Reads only the parts of tables that this process holds.
  void fill(std::span<const TableReader> readers, const LoadOptions& options);

  ResidentWeights(const ResidentWeights&) = delete;
  ResidentWeights& operator=(const ResidentWeights&) = delete;
  ~ResidentWeights();

  const Model& model() const { return *model_; }
  const std::shared_ptr<const ShardMap>& map() const { return map_; }
  const std::vector<ResidentTable>& tables() const { return tables_; }
  // What each rank holds in its own memory.
  const std::vector<int64_t>& rank_bytes() const { return rank_bytes_; }
  // Null if the shards lie in host memory.
  GpuRanks* gpus() const { return gpus_.get(); }
  bool reads_files() const { return reads_files_; }
  // Sets how rows are read from disk.
  void describe_reader(ServingStats& stats) const;

  // By rank, the share of each row cache that changes. A cache that cannot get the memory stays
  // empty.
  void resize_caches(std::span<const double> shares, CacheChange change) const;
  // Drops `object` after all its own memory. Only the thread that changes the weights may call.
  void keep_until_freed(std::shared_ptr<const void> object) const { kept_ = std::move(object); }

 private:
  void allocate(const Topology& topology, const Placement& placement,
                const std::vector<bool>& has_remapping, std::optional<int> only_rank,
                const StoreOptions& options);

  void place_rows(const TableConfig& config, const Topology& topology, ResidentShard& part);
  void open_files(std::span<const TableReader> readers);
  void add_stores(size_t table);

  mutable std::shared_ptr<const void> kept_;
  std::vector<double> withheld_shares_;
  std::shared_ptr<Model> model_;
  std::shared_ptr<const ShardMap> map_;
  std::vector<int64_t> rank_bytes_;
  std::shared_ptr<GpuRanks> gpus_;
  std::vector<Memory> arenas_;
  std::vector<Memory> pinned_;
  bool is_mapped_ = false;
  bool reads_files_ = false;
  std::unique_ptr<CheckpointFiles> files_;
  std::vector<ResidentTable> tables_;
};

// Whether any rank reads rows from the checkpoint as it serves.
bool reads_files(const Topology& topology, const Placement& placement, const FileOptions& options);

// Throws ErrorKind::kUnavailable unless this machine has that much memory for shards.
void require_host_memory(int64_t bytes);

}  // namespace shardwright
