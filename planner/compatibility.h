// Which shardings of a quantized table TorchRec 1.9.2 executes, and gets right.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "shardwright/core/plan.h"

namespace shardwright {

// Why TorchRec cannot shard this table by this type at all. Empty if it can.
std::string_view torchrec_objection(const TableConfig& table, ShardingType type, DeviceType device);

// Column widths must be multiples of this, so that a shard has an even number of code bytes.
int64_t torchrec_column_multiple(DataType type);

// Why TorchRec cannot execute these shards. Empty if it can.
std::string torchrec_objection(const TableConfig& table, const TablePlacement& placed,
                               const Topology& topology);

}  // namespace shardwright
