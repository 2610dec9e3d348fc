// The topology, as a file of its own or inside a model config.

#pragma once

#include <filesystem>
#include <string>

#include "shardwright/core/topology.h"
#include "shardwright/formats/json.h"
#include "shardwright/formats/json_writer.h"
#include "shardwright/formats/sizes.h"

namespace shardwright {

// `base` with the stated keys replaced. It is not completed, so that flags can still override it.
Topology parse_topology(const JsonValue& json, Topology base = {});
Topology read_topology(const std::filesystem::path& path, Topology base = {});

// A topology file that states whatever differs from a default Topology.
std::string format_topology(const Topology& topology);

// The same fields, into an object that is open.
void write_topology_fields(const Topology& topology, JsonWriter& json);

}  // namespace shardwright
