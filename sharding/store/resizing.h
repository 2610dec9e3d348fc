// A reload whose tables have more or fewer rows than those that are serving.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/sharding/store/version.h"

namespace shardwright {

// By table: num_embeddings, as the source's weights have it. A pruned table keeps its own, and so
// does one that the source lacks.
std::vector<int64_t> count_embeddings(const Model& model, const WeightSource& source);

Model with_embeddings(Model model, std::span<const int64_t> num_embeddings);

// Gives `inputs` those sizes, and returns the plan for them. A plan that the caller stated stays.
// Another has its row cuts moved in proportion, if it then fits beside the version that is serving.
// Otherwise the plan is new.
ShardingPlan resize(LoadInputs& inputs, std::span<const int64_t> num_embeddings,
                    bool is_plan_stated, const RuntimeOptions& options);

// The same cuts, for tables that have the rows of `to` in place of those of `from`.
Placement scale_rows(Placement placement, const Model& from, const Model& to);

}  // namespace shardwright
