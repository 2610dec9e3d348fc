// Where every shard of a model lies. It holds no weights, so any process can route by it.

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardwright/core/routing.h"

namespace shardwright {

// The shards that one lookup reads. A CPU reads all the row shards of a table that its process
// holds as one, so it adds their rows in id order and gets exactly the unsharded sum. Any other
// shard is a set by itself.
struct ShardSet {
  int rank = 0;
  int64_t column_offset = 0;
  int64_t columns = 0;
  bool has_all_rows = true;
  size_t first_shard = 0;     // In TableShards::shards.
  bool counts_misses = true;  // Of the sets that are all sent an id, one does.
};

struct TableShards {
  TableRef table;
  IdSpace ids;
  bool is_replicated = false;
  std::vector<Shard> shards;  // Those that have rows, by column and then by row.
  std::vector<int32_t> set_of_shard;
  std::vector<ShardSet> sets;  // Partial sums are added in this order.

  // For a table that is cut by rows. Ids are random, so it searches without branching on them.
  int32_t set_of_row(int64_t row) const {
    size_t first = 0;
    for (size_t count = shards.size(); count > 1; count -= count / 2) {
      first += count / 2 & -static_cast<size_t>(shards[first + count / 2].row_offset <= row);
    }
    return set_of_shard[first];
  }
};

// Names one feature's use of a shard set to any rank.
struct ShardKey {
  int32_t table = 0;
  int32_t feature = 0;  // Within the table.
  int32_t set = 0;
  ScalarType response_type = ScalarType::kFloat32;  // kUInt8 asks for stored rows.
};

// Never changes once built.
struct ShardMap {
  std::shared_ptr<const Model> model;
  int world_size = 1;
  DeviceType device = DeviceType::kCpu;
  std::vector<TableShards> tables;

  // Ignores the key's response type.
  ShardRouting routing(const ShardKey& key, ResponseTypes types) const;
  ShardRouting routing(const ShardKey& key) const;
};

// `placement` has passed the validator. `has_remapping` is by table.
ShardMap map_shards(std::shared_ptr<const Model> model, const Topology& topology,
                    const Placement& placement, const std::vector<bool>& has_remapping,
                    bool is_one_process);

}  // namespace shardwright
