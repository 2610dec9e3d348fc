// The store of a set whose row shards are kept in different stores.

#pragma once

#include <memory>
#include <vector>

#include "shardwright/sharding/store/shard_store.h"

namespace shardwright {

// Rows from `first_row` up to the next one's.
struct StoredRange {
  int64_t first_row = 0;
  std::shared_ptr<ShardStore> store;
};

// `ranges` ascend from row 0. Each store has the same shape, and turns away rows that it lacks.
std::unique_ptr<ShardStore> make_mixed_store(std::vector<StoredRange> ranges);

}  // namespace shardwright
