// The cost of Shardwright's own runtime, in the topology's way of serving.

#pragma once

#include <memory>

#include "shardwright/planner/cost_model.h"

namespace shardwright {

// The topology's constants, with its device's default for each one that is unstated.
CostConstants effective_costs(const Topology& topology);

struct RanksInUse {
  int count = 1;                   // From rank 0 up.
  bool are_shard_servers = false;  // Then the caller is none of them.
};

std::unique_ptr<CostModel> make_inference_cost_model(const Topology& topology, const Model& model,
                                                     RanksInUse ranks);

}  // namespace shardwright
