#pragma once

#include <memory>

#include "shardwright/core/phase_fair_mutex.h"
#include "shardwright/core/weight_source.h"
#include "shardwright/sharding/store/version.h"

namespace shardwright {

// Presents shards as an unsplit quantized checkpoint. Rows are put together as they are read.
// The caller holds a read lock. A read throws if rows have been updated since.
std::shared_ptr<const WeightSource> as_weight_source(std::shared_ptr<const Version> version,
                                                     std::shared_ptr<PhaseFairMutex> weights_mutex);

}  // namespace shardwright
