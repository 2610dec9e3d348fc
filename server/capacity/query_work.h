// The work that one query makes for the servers of a plan, by the planner's cost constants.

#pragma once

#include "shardwright/core/plan.h"
#include "shardwright/server/capacity/dense_cost.h"
#include "shardwright/server/capacity/queueing.h"

namespace shardwright::server {

// With one rank, a single server does it all. Otherwise each rank is a shard server.
QueryWork query_work(const Model& model, const Topology& topology, const Placement& placement,
                     const DenseCost& dense);

}  // namespace shardwright::server
