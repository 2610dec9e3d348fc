// What a shard costs more if it spills.

#pragma once

#include <cstdint>

#include "shardwright/core/plan.h"

namespace shardwright {

// A shard, and how many batches it looks up in each call.
struct ShardTraffic {
  const TableConfig* table = nullptr;
  Block block;
  double batches = 1;
};

// Ids are taken to be spread evenly over a table's shards. Safe to share between threads.
class SpillCosts {
 public:
  SpillCosts(const Topology& topology, int64_t batch_size);

  // In each call.
  double ids(const ShardTraffic& shard) const;
  // Of the shard's rows, for which its cache has room.
  double cached_share(const TableConfig& table, const Shard& shard) const;
  double hit_rate(const TableConfig& table, double cached_share) const;
  double added_ms(const ShardTraffic& shard, double cached_share) const;

 private:
  CostConstants costs_;
  int64_t batch_size_;
  int64_t row_alignment_;
  bool on_gpu_;
};

}  // namespace shardwright
