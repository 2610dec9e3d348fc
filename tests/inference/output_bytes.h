// Compares outputs byte for byte.

#pragma once

#include <string>

#include "shardwright/sharding/sharded_model.h"

namespace shardwright {

// The elements in row-major order, whatever the strides.
std::string raw_bytes(const TensorView& view);

// Expects forward_into() to write forward()'s values to column slices of wider matrices, and to
// leave the other columns alone.
void expect_same_in_buffers(const ShardedModel& sharded, const Batch& batch, bool column_major);

}  // namespace shardwright
