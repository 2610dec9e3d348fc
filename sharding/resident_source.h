#pragma once

#include <memory>

#include "shardwright/core/weight_source.h"
#include "shardwright/sharding/resident_weights.h"

namespace shardwright {

// Presents shards as an unsplit quantized checkpoint. Rows are put together as they are read.
std::shared_ptr<const WeightSource> as_weight_source(
    std::shared_ptr<const ResidentWeights> weights);

}  // namespace shardwright
