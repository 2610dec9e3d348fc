#include "shardwright/sharding/store/resizing.h"

#include <algorithm>
#include <utility>

#include "shardwright/core/error.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/quant/aliased_weights.h"
#include "shardwright/quant/checkpoint_names.h"
#include "shardwright/sharding/store/reload_room.h"

namespace shardwright {

std::vector<int64_t> count_embeddings(const Model& model, const WeightSource& source) {
  const AliasedWeights aliased(source, model);
  std::vector<int64_t> counts;
  for (const TableRef table : list_tables(model)) {
    counts.push_back(table.config->num_embeddings);
    for (const std::string& prefix : table_prefixes(table)) {
      const std::optional<TensorInfo> weight = aliased.find(prefix + kWeightSuffix);
      if (!weight || weight->shape.size() != 2) continue;
      if (!table.config->num_embeddings_post_pruning) counts.back() = weight->shape[0];
      break;
    }
  }
  return counts;
}

Model with_embeddings(Model model, std::span<const int64_t> num_embeddings) {
  auto next = num_embeddings.begin();
  for (ModuleConfig& module : model.modules) {
    for (TableConfig& table : module.tables) table.num_embeddings = *next++;
  }
  return complete_model(std::move(model));
}

Placement scale_rows(Placement placement, const Model& from, const Model& to) {
  const std::vector<TableRef> before = list_tables(from);
  const std::vector<TableRef> after = list_tables(to);
  for (size_t t = 0; t < placement.size(); ++t) {
    const auto scaled = [&, rows = before[t].config->rows()](int64_t row) {
      return static_cast<int64_t>(__int128_t{std::min(row, rows)} * after[t].config->rows() / rows);
    };
    for (Shard& shard : placement[t].shards) {
      shard.rows = scaled(shard.row_offset + shard.rows) - scaled(shard.row_offset);
      shard.row_offset = scaled(shard.row_offset);
    }
  }
  return placement;
}

ShardingPlan resize(LoadInputs& inputs, std::span<const int64_t> num_embeddings,
                    bool is_plan_stated, const RuntimeOptions& options) {
  const Model old = std::exchange(inputs.model, with_embeddings(inputs.model, num_embeddings));
  if (is_plan_stated || inputs.model == old) return inputs.plan;

  Topology room = topology_for_plan(inputs.topology, inputs.plan);
  const Placement scaled = scale_rows(place_plan(old, room, inputs.plan), old, inputs.model);
  ShardingPlan plan = to_plan(inputs.model, room, scaled);
  const Version& serving = *inputs.serving;
  if (!options.find_plan) return plan;
  if (check_plan(inputs.model, room, plan).violations.empty() &&
      !find_lack_of_room(inputs.model, {room, scaled}, serving))
    return plan;

  const std::vector<Footprint> held = rank_footprints(old, serving.topology, serving.placement);
  std::vector<int64_t> free_bytes(room.world_size);
  for (int rank = 0; rank < room.world_size; ++rank) {
    free_bytes[rank] =
        room.capacity_bytes(rank) - held[rank].total_bytes() + held[rank].cached_row_bytes;
  }
  if (!room.memory_bytes.empty()) room.memory_bytes = free_bytes;
  room.reserve_fraction = 0;
  room.reserve_bytes = 0;
  try {
    return options.find_plan(inputs.model, room);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNoPlan) throw;
    fail(ErrorKind::kUnavailable,
         "a reload holds both versions at once, and in the memory that is left {}", error.what());
  }
}

}  // namespace shardwright
