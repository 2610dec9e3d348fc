// Lets the search, which places each table by itself, give tied tables the same shards. Each tie
// becomes one table with the features of all.

#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "shardwright/core/model.h"
#include "shardwright/planner/planner_options.h"

namespace shardwright::planning {

struct MergedTies {
  Model model;
  std::vector<size_t> merged_of;    // By table index of the original.
  std::vector<size_t> original_of;  // By table index of `model`.
  // Otherwise it needs more buffers than the original does, so a plan of the original may fit where
  // none of this does.
  bool is_exact = true;
};

// Unset if nothing can be merged. A table stays by itself if it is pinned, or has constraints that
// differ from its owner's. TorchRec shares no rows, so for it all do.
std::optional<MergedTies> merge_ties(const Model& model, const PlannerOptions& options);

}  // namespace shardwright::planning
