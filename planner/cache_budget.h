// Shares memory among shards, each of which lies in it whole or spills behind a cache of any size.
//
// Each next byte goes where it saves the most time. That is the fractional knapsack on the lower
// convex hull of each shard's options, and so is the best sharing but for the last shard served.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shardwright/planner/spill_cost.h"

namespace shardwright::planning {

class CacheBudget {
 public:
  // `topology` has a spill. The shards have rows.
  CacheBudget(std::span<const ShardTraffic> shards, const Topology& topology,
              const SpillCosts& costs);

  // One for each shard. Unset if rows and caches cannot be held to `memory_bytes`, or the rows that
  // spill to `spilled_bytes`.
  std::optional<std::vector<ShardStorage>> share(int64_t memory_bytes, int64_t spilled_bytes) const;

  // No cut of the shards and no sharing of that memory adds less time in all.
  double least_added_ms(int64_t memory_bytes) const;

 private:
  struct Option {
    int64_t bytes = 0;
    double ms = 0;
  };
  // By ascending bytes. The last is the whole shard.
  using Options = std::vector<Option>;
  struct Sharing {
    std::vector<int64_t> bytes;
    double ms_per_byte = 0;  // What one more byte would save.
  };

  // `fine_ms` is charged for each byte that spills.
  Sharing share_greedily(int64_t memory_bytes, double fine_ms) const;

  Spill spill_;
  std::vector<Options> shards_;
  int64_t least_bytes_ = 0;
};

}  // namespace shardwright::planning
