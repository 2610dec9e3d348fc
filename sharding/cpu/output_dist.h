// Turns a micro-batch's responses into the caller's outputs: adds partial sums, divides means, puts
// bucketized sequences back in order, converts, and expands per-request features.

#pragma once

#include <span>

#include "shardwright/core/executor.h"
#include "shardwright/sharding/cpu/input_dist.h"

namespace shardwright {

// `matrices` have the right sizes, and contiguous rows.
void assemble(const InputDist& sent, std::span<const MutableTensorView> matrices,
              Executor& executor);

}  // namespace shardwright
