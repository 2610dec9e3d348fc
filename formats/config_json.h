// The model config: tables, their constraints, and perhaps a topology.

#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "shardwright/core/model.h"
#include "shardwright/core/plan.h"
#include "shardwright/core/topology.h"
#include "shardwright/formats/json.h"

namespace shardwright {

class SafetensorsFile;

// The metadata key under which a checkpoint holds its model config.
inline constexpr const char* kConfigMetadataKey = "shardwright.config";

struct Config {
  Model model;        // Completed.
  Topology topology;  // Not completed, so that flags can still override it.
};

Config parse_config(const JsonValue& json);

// `path` is a JSON config, or a checkpoint that holds one.
Config read_config(const std::filesystem::path& path);

// The same, with the plan's topology and batch size wherever the config states none.
Config parse_config(const JsonValue& json, const ShardingPlan& defaults);
Config read_config(const std::filesystem::path& path, const ShardingPlan& defaults);

// Once all that is stated is in `topology`: drops the plan's costs and spill, if it still has them
// but is now for another device.
void drop_other_device(const ShardingPlan& defaults, Topology& topology);

// The config in a checkpoint's metadata, if there is one.
std::optional<Config> stored_config(const SafetensorsFile& checkpoint);

// A line for each table. parse_config() gives the same model back.
std::string format_config(const Model& model, const Topology& topology = {});

}  // namespace shardwright
