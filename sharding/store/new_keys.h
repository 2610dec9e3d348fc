// The rows that an update writes in a table with an id map, and the ids that it adds to a keys map.

#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "shardwright/core/id_index.h"
#include "shardwright/sharding/store/resident_weights.h"

namespace shardwright {

// For one table and one change. It writes nothing itself.
class NewKeys {
 public:
  // This process holds a shard of the table. Both arguments must outlive it.
  NewKeys(const ResidentWeights& weights, const ResidentTable& table);

  // An id that has no row of its own gets kPrunedId or, in a keys map, the next free row. Throws if
  // there is none.
  std::vector<int64_t> rows_of(std::span<const int64_t> ids);

  // One for each shard, if any id is new.
  std::vector<ShardStore::Write> prepare_writes() const;
  // Those that make the map what it is now again.
  std::vector<ShardStore::Write> prepare_undoing() const;

 private:
  std::vector<ShardStore::Write> prepare(const std::map<int64_t, IdBucket>& buckets,
                                         int64_t first_free_row) const;
  int64_t add(int64_t id);

  const ResidentWeights& weights_;
  const ResidentTable& table_;
  const Tensor memory_;  // The index, or a copy if that lies on a GPU.
  const IdIndex index_;
  int64_t first_free_row_;
  std::unordered_map<int64_t, int64_t> added_;
  std::map<int64_t, IdBucket> changed_;  // By their numbers.
};

}  // namespace shardwright
