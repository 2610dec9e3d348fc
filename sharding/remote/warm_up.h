// Warms the row caches of one rank's shards, in a process that has no others to ask.

#pragma once

#include "shardwright/sharding/remote/rank_shards.h"
#include "shardwright/sharding/remote/remote_tables.h"

namespace shardwright {

// Looks up what `tables` would send to `rank` for the batch, in the newest state of `shards`.
void warm_up_rank(const RemoteTables& tables, const Batch& batch, int rank, RankShards& shards);

}  // namespace shardwright
