// Writes a piece of a batch as one message for each rank.

#pragma once

#include "shardwright/sharding/cpu/micro_batch.h"
#include "shardwright/sharding/lookup/rank_buffers.h"

namespace shardwright {

// A rank that is asked nothing gets an empty region.
void write_questions(const MicroBatch& piece, RankBuffers& messages);

// What a rank computes for an ask: a mean is divided only once its parts have been added.
inline Pooling answer_pooling(const Ask& ask) {
  return ask.is_partial && ask.pooling == Pooling::kMean ? Pooling::kSum : ask.pooling;
}

}  // namespace shardwright
