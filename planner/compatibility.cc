#include "shardwright/planner/compatibility.h"

#include <algorithm>

#include <fmt/format.h>

namespace shardwright {

std::string_view torchrec_objection(const TableConfig& table, ShardingType type,
                                    DeviceType device) {
  if (type == ShardingType::kTableWise) return {};
  if (type == ShardingType::kReplicated) return "TorchRec does not replicate quantized tables";
  if (!has_scale_and_bias(table.type())) return "TorchRec keeps FP16 and FP32 tables whole";
  if (type == ShardingType::kRowWise && table.pooling == Pooling::kMean) {
    return "TorchRec gets MEAN wrong over row shards";
  }
  if (type == ShardingType::kColumnWise && table.pooling == Pooling::kNone &&
      device == DeviceType::kCpu) {
    return "TorchRec cannot cut a sequence table by column on a CPU";
  }
  return {};
}

int64_t torchrec_column_multiple(DataType type) { return std::max(16 / bits_per_value(type), 1); }

std::string torchrec_objection(const TableConfig& table, const TablePlacement& placed,
                               const Topology& topology) {
  if (placed.spills()) return "TorchRec cannot execute shards that spill";
  const ShardingType type = placed.sharding_type;
  const std::string_view objection = torchrec_objection(table, type, topology.compute_device);
  if (!objection.empty()) return std::string(objection);
  const int64_t multiple = torchrec_column_multiple(table.type());
  const int64_t count = std::ssize(placed.shards);
  int64_t next_row = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Shard& shard = placed.shards[i];
    if (type == ShardingType::kColumnWise && shard.columns % multiple != 0) {
      return fmt::format("a shard has {}, but TorchRec needs a multiple of {} for {}",
                         counted(shard.columns, "column"), multiple, table.type());
    }
    if (type == ShardingType::kRowWise && (count != topology.world_size || shard.rank != i ||
                                           (shard.rows > 0 && shard.row_offset != next_row))) {
      return "TorchRec needs one row shard on every rank, in the order of the ranks";
    }
    next_row += shard.rows;
  }
  return {};
}

}  // namespace shardwright
