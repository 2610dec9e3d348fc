// Fills every rank's shards from the one rank that can read the weights.

#pragma once

#include <span>

#include "shardwright/comm/communicator.h"
#include "shardwright/sharding/store/resident_weights.h"

namespace shardwright {

// Every rank calls it; only the source has `readers`. The source quantizes and cuts a few megabytes
// at a time, and a rank is sent exactly the bytes of its own shards. If reading fails, all throw.
void scatter_weights(Communicator& communicator, int source, std::span<const TableReader> readers,
                     ResidentWeights& weights, const ResidentWeights::LoadOptions& options);

}  // namespace shardwright
