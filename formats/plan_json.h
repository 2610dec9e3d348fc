// The plan file: the shape of TorchRec's ShardingPlan._serialize(), with a few keys beside `plan`.

#pragma once

#include <filesystem>
#include <string>

#include "shardwright/core/plan.h"
#include "shardwright/core/topology.h"
#include "shardwright/formats/json.h"

namespace shardwright {

// Checks the form alone. Whether ranks and shards make sense is for check_plan().
ShardingPlan parse_plan(const JsonValue& json);
ShardingPlan read_plan(const std::filesystem::path& path);

// A line for each shard, except that a very large plan leaves even shards unstated. `topology`
// gives the devices in placements such as "rank:9/cuda:1". Throws if read_plan() would refuse the
// size.
std::string format_plan(const ShardingPlan& plan, const Topology& topology);

// Also takes "replicated", and TorchRec's table_row_wise and table_column_wise.
ShardingType parse_sharding_type(const JsonValue& json);

}  // namespace shardwright
