#pragma once

#include <cstdint>

#include "shardwright/core/batch.h"
#include "shardwright/core/model.h"

namespace shardwright {

inline constexpr double kRandomZipfExponent = 1.05;

struct RandomBatchOptions {
  uint64_t seed = 0;
  // False: a bag's length is its pooling factor, rounded up or down at random. True: anything from
  // none to twice that.
  bool vary_lengths = false;
};

// A batch of model.batch_size samples for a completed model, with a key for each feature. Ids
// follow a Zipf law of exponent 1.05, and the popular ones are scattered over the table. A feature
// with a smaller entry in batch_sizes has that many bags, which consecutive samples share.
Batch make_random_batch(const Model& model, const RandomBatchOptions& options = {});

}  // namespace shardwright
