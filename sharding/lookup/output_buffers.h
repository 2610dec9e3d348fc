#pragma once

#include <span>

#include "shardwright/sharding/lookup/bound_batch.h"
#include "shardwright/sharding/types/outputs.h"

namespace shardwright {

// Throws unless the caller's `buffers` lie on `device`, and can hold the batch's outputs.
void check_output_buffers(std::span<const MutableTensorView> buffers, const OutputLayout& layout,
                          const BoundBatch& batch, DeviceId device);

}  // namespace shardwright
