#pragma once

#include <string>

#include "shardwright/sharding/outputs.h"

namespace shardwright {

// The outputs that one of the model's modules has in PyTorch: a matrix, or one for each sequence.
OutputSpec module_outputs(const Model& model, const std::string& path, ScalarType dtype);

}  // namespace shardwright
