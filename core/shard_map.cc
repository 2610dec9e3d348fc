#include "shardwright/core/shard_map.h"

#include <algorithm>
#include <map>
#include <utility>

namespace shardwright {
namespace {

// Puts the shards for which `key_of(index)` is equal in one set. The sets are in the keys' order.
template <typename KeyOf>
void form_sets(TableShards& table, const KeyOf& key_of) {
  std::map<size_t, std::vector<size_t>> members;
  for (size_t s = 0; s < table.shards.size(); ++s) members[key_of(s)].push_back(s);
  table.set_of_shard.resize(table.shards.size());
  for (const auto& [key, shards] : members) {
    int64_t rows = 0;
    for (const size_t s : shards) {
      rows += table.shards[s].rows;
      table.set_of_shard[s] = static_cast<int32_t>(table.sets.size());
    }
    const Shard& first = table.shards[shards.front()];
    table.sets.push_back({first.rank, first.column_offset, first.columns,
                          rows == table.table.config->rows(), shards.front(),
                          first.row_offset == 0 && first.column_offset == 0});
  }
}

}  // namespace

ShardRouting ShardMap::routing(const ShardKey& key, ResponseTypes types) const {
  const TableShards& own = tables[key.table];
  const auto [module, config] = own.table;
  const ShardSet& set = own.sets[key.set];
  return route_shard({*config, static_cast<size_t>(key.feature), own.ids,
                      takes_batch_weights(*config, module->kind), set.columns, set.has_all_rows},
                     types);
}

ShardRouting ShardMap::routing(const ShardKey& key) const {
  const ShardRouting pooled = routing(key, {key.response_type, key.response_type});
  return key.response_type == ScalarType::kUInt8 ? pooled.as_stored_rows() : pooled;
}

ShardMap map_shards(std::shared_ptr<const Model> model, const Topology& topology,
                    const Placement& placement, const std::vector<bool>& has_remapping,
                    bool is_one_process) {
  ShardMap map{std::move(model), topology.world_size, topology.compute_device};
  for (const TableRef ref : list_tables(*map.model)) {
    const TablePlacement& placed = placement[map.tables.size()];
    TableShards table{ref, id_space_of(*ref.config, has_remapping[map.tables.size()]),
                      placed.sharding_type == ShardingType::kReplicated, placed.shards};
    std::erase_if(table.shards, [](const Shard& shard) { return shard.rows == 0; });
    std::ranges::stable_sort(table.shards, {}, [](const Shard& shard) {
      return std::pair(shard.column_offset, shard.row_offset);
    });
    const bool joins_rows = map.device == DeviceType::kCpu && table.shards.back().row_offset > 0;
    form_sets(table, [&](size_t s) -> size_t {
      if (!joins_rows) return s;
      return is_one_process ? 0 : table.shards[s].rank;
    });
    map.tables.push_back(std::move(table));
  }
  return map;
}

}  // namespace shardwright
