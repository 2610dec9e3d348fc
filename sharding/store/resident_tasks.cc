#include "shardwright/sharding/store/resident_tasks.h"

#include <span>

#include "shardwright/sharding/store/host_store.h"

namespace shardwright {
namespace {

cuda::LookupTask task_of(const ResidentWeights& weights, const ShardKey& key) {
  const TableShards& table = weights.map()->tables[key.table];
  const TableConfig& config = *table.table.config;
  const ResidentShard& part = weights.tables()[key.table].shards[table.sets[key.set].first_shard];
  cuda::ShardRows rows = gpu_rows_of(part);
  rows.id_count = config.id_map ? config.rows() : table.ids.id_count;
  if (weights.tables()[key.table].has_remapping) rows.remapping = part.remapping(config).data;
  rows.type = config.type();
  rows.has_wide_remapping = remapping_type(config) == ScalarType::kInt64;
  cuda::LookupTask task{.shard = rows,
                        .position_count = config.position_weight_count(key.feature),
                        .is_mean = weights.map()->routing(key).pooling == Pooling::kMean};
  if (task.position_count > 0)
    task.weights.data = part.position_weights(config, key.feature).data();
  return task;
}

std::unique_ptr<cuda::RowCaches> caches_of(const ResidentWeights& weights, int rank,
                                           cuda::Gpu& gpu) {
  cuda::TaskList<cuda::FillCacheTask> tasks;
  bool has_any = false;
  for (const ResidentTable& table : weights.tables()) {
    for (const ResidentShard& part : table.shards) {
      if (table.shares_rows || part.shard.rank != rank || !part.shard.storage.spills()) continue;
      tasks.add({gpu_rows_of(part), part.cache.records});
      has_any = true;
    }
  }
  return has_any ? std::make_unique<cuda::RowCaches>(gpu, tasks) : nullptr;
}

}  // namespace

ResidentTasks::ResidentTasks(const ResidentWeights& weights, int rank, cuda::Stream& stream)
    : caches_(caches_of(weights, rank, stream.gpu())) {
  const std::vector<TableShards>& tables = weights.map()->tables;
  first_tasks_.resize(tables.size());
  for (int32_t t = 0; t < std::ssize(tables); ++t) {
    for (int32_t set = 0; set < std::ssize(tables[t].sets); ++set) {
      first_tasks_[t].push_back(static_cast<int32_t>(tasks_.size()));
      if (tables[t].sets[set].rank != rank) continue;
      for (int32_t f = 0; f < std::ssize(tables[t].table.config->feature_names); ++f) {
        tasks_.push_back(task_of(weights, {t, f, set}));
        const TableConfig& config = *tables[t].table.config;
        const ResidentShard& part = weights.tables()[t].shards[tables[t].sets[set].first_shard];
        id_indices_.push_back(config.id_map ? IdIndex::at(part.id_index(config).data, config)
                                            : IdIndex{});
      }
    }
  }
  const std::span<const std::byte> bytes = std::as_bytes(std::span(tasks_));
  memory_ = stream.gpu().allocate(std::ssize(bytes));
  stream.upload(memory_.get(), bytes.data(), std::ssize(bytes));
  stream.synchronize();
}

}  // namespace shardwright
