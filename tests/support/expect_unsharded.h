// Checks a sharded model against the scalar reference.

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardwright/core/batch.h"
#include "shardwright/core/executor.h"
#include "shardwright/core/weight_source.h"
#include "shardwright/sharding/types/outputs.h"

namespace shardwright {

// Expects each of `outputs`, however they are grouped, to equal the reference bit for bit, and to
// be within its float64 bound. Those of `reordered_tables` need only be within the bound.
void expect_unsharded(const Model& model, const WeightSource& weights, const Batch& batch,
                      const Outputs& outputs, const std::vector<bool>& reordered_tables = {});

// Claims to have `threads` threads, and runs the tasks backwards on the caller's.
std::shared_ptr<Executor> backwards_executor(int threads);

}  // namespace shardwright
