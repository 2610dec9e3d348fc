// Lets the search, which knows nothing of caches, place tables that spill.

#pragma once

#include <map>
#include <memory>

#include "shardwright/planner/cost_model.h"

namespace shardwright::planning {

// For each table that spills, the share of any shard's rows that its cache has room for.
using CachedShares = std::map<const TableConfig*, double>;

// Under the topology's spill. It is at least the smallest cache.
ShardStorage storage_for_share(const TableConfig& table, const Block& block,
                               const Topology& topology, double cached_share);

// Prices those tables' shards with that storage.
std::unique_ptr<CostModel> with_cached_shares(std::unique_ptr<CostModel> costs,
                                              const Topology& topology, CachedShares shares);

}  // namespace shardwright::planning
