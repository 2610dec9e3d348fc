#pragma once

#include <string>

#include "shardwright/sharding/sharded_model.h"

namespace shardwright {

// The same weights, with the outputs that one of the model's modules has in PyTorch: a matrix, or
// one for each sequence.
ShardedModel select_module(const ShardedModel& model, const std::string& path, ScalarType dtype);

}  // namespace shardwright
