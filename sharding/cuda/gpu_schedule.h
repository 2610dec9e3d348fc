// A schedule as GPUs run it. The CPU treats a row-wise table as one stripe, since all its memory is
// at hand. A GPU reads only its own, so here the unit is the shard.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/quant/cuda/kernels.h"
#include "shardwright/sharding/lookup/lookup_plan.h"
#include "shardwright/sharding/types/group_options.h"

namespace shardwright {

// Names a use of a shard to any rank.
struct ShardKey {
  int32_t table = 0;
  int32_t feature = 0;  // Within the table.
  int32_t shard = 0;    // In ResidentTable::shards.
  ScalarType reply_type = ScalarType::kFloat32;
};

// One shard, as one output reads it.
struct ShardUse {
  ShardUse(const ResidentWeights& weights, const ShardKey& shard_key);

  ShardKey key;
  int rank = 0;
  int64_t first_column = 0;
  // All of a lookup but its bags and its destination. Its pointers are null if the shard lies in
  // another process.
  cuda::LookupTask task;
  // The ids that travel to it.
  cuda::IdSelection selection;
  bool is_sequence = false;
  bool uses_batch_weights = false;

  int64_t columns() const { return task.shard.columns; }
};

// How an output's shards make up its result.
enum class Combine {
  kColumns,   // Each has some of the columns; a table-wise one has all.
  kReplicas,  // Any has all of it.
  kSums,      // Row-wise: each gives an fp32 term for every row.
  kRows,      // Row-wise, for a sequence: each gives the rows of its own ids.
};

// One slot of the output layout.
struct OutputUse {
  size_t feature = 0;  // In Schedule::features.
  size_t matrix = 0;
  int64_t first_column = 0;
  int64_t dim = 0;
  Pooling pooling = Pooling::kSum;
  Combine combine = Combine::kColumns;
  int32_t checked_output = cuda::kUnchecked;  // Unless an earlier slot has the same output.
  // Every rank has the batch and needs every shard's reply, so no shard writes in place.
  bool is_gathered = false;
  std::vector<ShardUse> shards;
  double stated_ids_per_bag = 1;  // The config's pooling factor.

  // Whether a call on `home` looks the shard up in place.
  bool is_at(const ShardUse& shard, int home) const { return shard.rank == home && !is_gathered; }
  // Those that such a call reads: the home's own replica if it has one, and otherwise all.
  std::span<const ShardUse> shards_for(int home) const;
};

// Never changes once built. The schedule must outlive it.
struct GpuSchedule {
  GpuSchedule(const Schedule& schedule, const Topology& topology, const GroupOptions& group);

  const Schedule& base;
  std::vector<OutputUse> outputs;
  bool has_sequence = false;
};

}  // namespace shardwright
