// The `id_map` of a table in a model config.

#pragma once

#include "shardwright/core/id_map.h"
#include "shardwright/formats/json.h"
#include "shardwright/formats/json_writer.h"

namespace shardwright {

IdMapConfig parse_id_map(const JsonValue& json);

// An object with the kind, and each field that is not at its default.
void write_id_map(JsonWriter& json, const IdMapConfig& map);

}  // namespace shardwright
