// Checks a sharded model against the scalar reference.

#pragma once

#include <cstdint>
#include <memory>

#include "shardwright/core/batch.h"
#include "shardwright/core/executor.h"
#include "shardwright/core/weight_source.h"
#include "shardwright/sharding/outputs.h"

namespace shardwright {

// Expects each of `outputs`, however they are grouped, to equal the reference bit for bit, and to
// be within its float64 bound.
void expect_unsharded(const Model& model, const WeightSource& weights, const Batch& batch,
                      const Outputs& outputs);

// Claims to have `threads` threads, and runs the tasks backwards on the caller's.
std::shared_ptr<Executor> backwards_executor(int threads);

}  // namespace shardwright
