#pragma once

#include <span>

#include "shardwright/core/batch.h"
#include "shardwright/core/model.h"
#include "shardwright/core/model_outputs.h"
#include "shardwright/core/progress.h"
#include "shardwright/core/weight_source.h"
#include "shardwright/quant/reference.h"

namespace shardwright {

// Compares all of a model's outputs for a batch, names and order included, with the unsharded
// scalar reference, one output at a time.
Comparison compare_with_reference(const Model& model, const WeightSource& weights,
                                  const Batch& batch, std::span<const NamedOutput> outputs,
                                  const ProgressCallback& progress = {});

}  // namespace shardwright
