// The model config: tables, their constraints, and perhaps a topology.

#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "shardwright/core/model.h"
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

// The config in a checkpoint's metadata, if there is one.
std::optional<Config> stored_config(const SafetensorsFile& checkpoint);

// A line for each table. parse_config() gives the same model back.
std::string format_config(const Model& model, const Topology& topology = {});

}  // namespace shardwright
