// Loads one rank's shards, in step with the rest of its group.

#pragma once

#include "shardwright/sharding/store/version.h"

namespace shardwright {

// Every rank calls it, and all return or all throw. Before any shard is read they agree that they
// have the same model, plan, options and weights. `options` has an executor.
Version load_rank(LoadInputs inputs, const RuntimeOptions& options);

}  // namespace shardwright
