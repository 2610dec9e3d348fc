#pragma once

#include <span>
#include <vector>

#include "shardwright/core/batch.h"
#include "shardwright/core/model.h"
#include "shardwright/core/model_outputs.h"
#include "shardwright/core/plan.h"
#include "shardwright/core/progress.h"
#include "shardwright/core/weight_source.h"
#include "shardwright/quant/reference.h"

namespace shardwright {

// Compares all of a model's outputs for a batch, names and order included, with the unsharded
// scalar reference, one output at a time. The outputs of `reordered_tables`, whose sums were added
// up in another order, need only be within the float64 bound.
Comparison compare_with_reference(const Model& model, const WeightSource& weights,
                                  const Batch& batch, std::span<const NamedOutput> outputs,
                                  const ProgressCallback& progress = {},
                                  const std::vector<bool>& reordered_tables = {});

// By table index: those whose sums a group of processes adds up from several ranks' parts.
std::vector<bool> reordered_tables(const Model& model, const ShardingPlan& plan);

}  // namespace shardwright
