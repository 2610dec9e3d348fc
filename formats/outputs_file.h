// A batch's outputs on disk.

#pragma once

#include <filesystem>
#include <span>

#include "shardwright/core/model_outputs.h"

namespace shardwright {

// Writes safetensors with a tensor for each output, "<full name>.lengths" for each sequence, and
// the outputs' order as metadata `keys`. The views are in host memory, and may be strided.
void write_outputs(const std::filesystem::path& path, std::span<const NamedOutput> outputs);

}  // namespace shardwright
