// A model's shards in memory: one arena per rank, laid out by core/footprint.h.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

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
#include "shardwright/sharding/types/gpu_call.h"

namespace shardwright {

class GpuRanks;

// A shard that has rows, and its place in an arena.
struct ResidentShard {
  Shard shard;
  ShardLayout layout;
  std::byte* memory = nullptr;  // Null if another process holds it.
  DeviceId device;

  // uint8 stored rows, by the table's own row numbers.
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
  std::vector<std::unique_ptr<ShardStore>> stores;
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
};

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
                  const GpuOptions& gpu = {});

  // Room for the shards of one rank, to be filled before it is shared. `model` states its types.
  ResidentWeights(Model model, const Topology& topology, const Placement& placement,
                  const std::vector<bool>& has_remapping, int rank, const GpuOptions& gpu = {});
  // Reads only the parts of tables that this process holds.
  void fill(std::span<const TableReader> readers, const LoadOptions& options);

  ResidentWeights(const ResidentWeights&) = delete;
  ResidentWeights& operator=(const ResidentWeights&) = delete;

  // Puts another kind of store in the arena's place, before the weights are shared. Returns the
  // old.
  std::unique_ptr<ShardStore> replace_store(size_t table, size_t set,
                                            std::unique_ptr<ShardStore> store) {
    return std::exchange(tables_[table].stores[set], std::move(store));
  }

  const Model& model() const { return *model_; }
  const std::shared_ptr<const ShardMap>& map() const { return map_; }
  const std::vector<ResidentTable>& tables() const { return tables_; }
  // The size of each rank's arena.
  const std::vector<int64_t>& rank_bytes() const { return rank_bytes_; }
  // Null if the shards lie in host memory.
  GpuRanks* gpus() const { return gpus_.get(); }

 private:
  void allocate(const Topology& topology, const Placement& placement,
                const std::vector<bool>& has_remapping, std::optional<int> only_rank,
                const GpuOptions& gpu);

  void add_stores(const TableShards& layout, ResidentTable& table) const;

  std::shared_ptr<Model> model_;
  std::shared_ptr<const ShardMap> map_;
  std::vector<int64_t> rank_bytes_;
  std::shared_ptr<GpuRanks> gpus_;
  std::vector<Memory> arenas_;
  std::vector<ResidentTable> tables_;
};

// Throws ErrorKind::kUnavailable unless this machine has that much memory for shards.
void require_host_memory(int64_t bytes);

}  // namespace shardwright
