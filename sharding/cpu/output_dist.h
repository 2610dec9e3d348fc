// Turns a round's answers into the caller's outputs: adds partial sums in rank order, divides
// means, puts routed sequences back in order, converts, and expands per-request features.

#pragma once

#include <span>

#include "shardwright/core/executor.h"
#include "shardwright/sharding/cpu/micro_batch.h"
#include "shardwright/sharding/lookup/rank_buffers.h"

namespace shardwright {

// `matrices` have the right sizes, and contiguous rows.
void assemble(const MicroBatch& piece, const RankBuffers& answers,
              std::span<const MutableTensorView> matrices, Executor& executor);

}  // namespace shardwright
