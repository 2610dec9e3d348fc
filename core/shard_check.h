// The part of the plan validator that looks at one table's geometry.

#pragma once

#include <string>
#include <vector>

#include "shardwright/core/model.h"
#include "shardwright/core/plan.h"

namespace shardwright {

struct ShardCheck {
  std::vector<std::string> faults;  // Worded to follow the table's label.
  std::vector<Shard> shards;        // In the entry's order. Empty if there are faults.
};

// Fills in what `entry` leaves unsaid, reads TorchRec's padded widths as whole rows, and checks
// that the shards tile the table on ranks below `world_size`.
ShardCheck check_shards(const TableConfig& table, const TableSharding& entry, int world_size);

}  // namespace shardwright
