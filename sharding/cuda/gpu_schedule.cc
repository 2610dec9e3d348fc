#include "shardwright/sharding/cuda/gpu_schedule.h"

#include <algorithm>

namespace shardwright {
namespace {

Combine combine_of(const ResidentTable& table) {
  const Shard& last = table.shards.back().shard;
  if (last.row_offset > 0) {
    // Who owns a pruned table's id is known only where its remapping lies.
    const bool by_rows = table.table.config->pooling == Pooling::kNone && !table.has_remapping;
    return by_rows ? Combine::kRows : Combine::kSums;
  }
  return table.shards.size() > 1 && last.column_offset == 0 ? Combine::kReplicas
                                                            : Combine::kColumns;
}

cuda::ShardRows rows_of(const ResidentTable& table, const ResidentShard& part) {
  const TableConfig& config = *table.table.config;
  const bool has_remapping = table.has_remapping && part.memory != nullptr;
  return {.data = part.memory,
          .first_row = part.shard.row_offset,
          .rows = part.shard.rows,
          .id_count = table.has_remapping ? config.num_embeddings : config.rows(),
          .remapping = has_remapping ? part.remapping(config).data : nullptr,
          .stride_bytes = static_cast<uint32_t>(part.layout.row_stride_bytes),
          .columns = static_cast<int32_t>(part.shard.columns),
          .type = config.type(),
          .has_wide_remapping = remapping_type(config) == ScalarType::kInt64};
}

}  // namespace

ShardUse::ShardUse(const ResidentWeights& weights, const ShardKey& shard_key) : key(shard_key) {
  const ResidentTable& table = weights.tables().at(key.table);
  const ResidentShard& part = table.shards.at(key.shard);
  const TableConfig& config = *table.table.config;
  const Combine combine = combine_of(table);
  rank = part.shard.rank;
  first_column = part.shard.column_offset;
  is_sequence = config.pooling == Pooling::kNone;
  uses_batch_weights = config.is_weighted && table.table.module->kind == ModuleKind::kPooled;
  task = {.shard = rows_of(table, part),
          .position_count = config.position_weight_count(key.feature),
          .is_mean = config.pooling == Pooling::kMean && combine != Combine::kSums};
  if (task.position_count > 0 && part.memory != nullptr) {
    task.weights.data = part.position_weights(config, key.feature).data();
  }

  const int64_t id_count = task.shard.id_count;
  selection = {.id_count = id_count, .end_id = id_count, .takes_strays = true};
  // Remappings and position weights lie with the shards, which then need the bag as it stands.
  const bool is_row_wise = combine == Combine::kRows || combine == Combine::kSums;
  if (!is_row_wise || table.has_remapping || task.position_count > 0) return;
  selection.first_id = part.shard.row_offset;
  selection.end_id = part.shard.row_offset + part.shard.rows;
  selection.takes_strays = is_sequence && part.shard.row_offset == 0;
}

std::span<const ShardUse> OutputUse::shards_for(int home) const {
  if (combine != Combine::kReplicas) return shards;
  const auto own =
      std::ranges::find_if(shards, [&](const ShardUse& shard) { return is_at(shard, home); });
  return own == shards.end() ? std::span(shards) : std::span(own, 1);
}

GpuSchedule::GpuSchedule(const Schedule& schedule, const Topology& topology,
                         const GroupOptions& group)
    : base(schedule) {
  const OutputLayout& layout = *schedule.layout;
  const bool same_batch =
      group.communicator && topology.serving == Serving::kSameBatch && topology.world_size > 1;
  std::vector<bool> seen(layout.outputs.size());
  for (size_t m = 0; m < layout.matrices.size(); ++m) {
    has_sequence |= layout.matrices[m].is_sequence;
    for (size_t s = 0; s < layout.matrices[m].slots.size(); ++s) {
      const OutputSlot& slot = layout.matrices[m].slots[s];
      const ModelOutput& output = layout.outputs[slot.output];
      const ResidentTable& table = schedule.weights->tables()[output.table];
      OutputUse& use = outputs.emplace_back(
          OutputUse{.feature = schedule.matrix_features[m][s],
                    .matrix = m,
                    .first_column = slot.column,
                    .dim = output.dim,
                    .pooling = table.table.config->pooling,
                    .combine = combine_of(table),
                    .checked_output =
                        seen[slot.output] ? cuda::kUnchecked : static_cast<int32_t>(slot.output)});
      seen[slot.output] = true;
      use.stated_ids_per_bag = table.table.config->pooling_factors[output.feature];
      const auto shards = static_cast<int32_t>(table.shards.size());
      use.is_gathered =
          same_batch && !(use.combine == Combine::kReplicas && shards == topology.world_size);
      ScalarType reply = use.combine == Combine::kSums ? ScalarType::kFloat32 : layout.dtype;
      if (group.communicator && reply == ScalarType::kFloat32)
        reply = group.wire_dtype.value_or(reply);
      for (int32_t shard = 0; shard < shards; ++shard) {
        use.shards.emplace_back(*schedule.weights,
                                ShardKey{static_cast<int32_t>(output.table),
                                         static_cast<int32_t>(output.feature), shard, reply});
      }
    }
  }
}

}  // namespace shardwright
