#include "shardwright/sharding/store/resident_tasks.h"

#include <span>

#include "shardwright/sharding/store/resident_weights.h"

namespace shardwright {
namespace {

cuda::LookupTask task_of(const ResidentWeights& weights, const ShardKey& key) {
  const TableShards& table = weights.map()->tables[key.table];
  const TableConfig& config = *table.table.config;
  const ResidentShard& part = weights.tables()[key.table].shards[table.sets[key.set].first_shard];
  cuda::LookupTask task{
      .shard = {.data = part.memory,
                .first_row = part.shard.row_offset,
                .rows = part.shard.rows,
                .id_count = config.id_map ? config.rows() : table.ids.id_count,
                .remapping = weights.tables()[key.table].has_remapping ? part.remapping(config).data
                                                                       : nullptr,
                .stride_bytes = static_cast<uint32_t>(part.layout.row_stride_bytes),
                .columns = static_cast<int32_t>(part.shard.columns),
                .type = config.type(),
                .has_wide_remapping = remapping_type(config) == ScalarType::kInt64},
      .position_count = config.position_weight_count(key.feature),
      .is_mean = weights.map()->routing(key).pooling == Pooling::kMean};
  if (task.position_count > 0)
    task.weights.data = part.position_weights(config, key.feature).data();
  return task;
}

}  // namespace

ResidentTasks::ResidentTasks(const ResidentWeights& weights, int rank, cuda::Stream& stream) {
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
