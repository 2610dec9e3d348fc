// The one byte count. The planner budgets with it, the validator checks with it, and the engine
// lays memory out by it. It is additive: a rank holds the sum over its shards. It covers tables and
// Shardwright's buffers, not the caller's batches and outputs. Sums saturate at kUnlimited.

#pragma once

#include <cstdint>
#include <vector>

#include "shardwright/core/model.h"
#include "shardwright/core/plan.h"
#include "shardwright/core/topology.h"

namespace shardwright {

// One shard in its rank's arena: its rows or its row cache, then what it needs to look ids up by
// itself. Each part starts on a cache line. An empty shard takes nothing.
struct ShardLayout {
  int64_t row_stride_bytes = 0;
  int64_t remapping_offset = 0;         // A pruned table's remapping, or an IdIndex.
  int64_t position_weights_offset = 0;  // fp32, feature after feature.
  int64_t total_bytes = 0;
};

ShardLayout shard_layout(const TableConfig& table, const Block& block, int64_t row_alignment,
                         const ShardStorage& storage = {});

// All the shard's rows, wherever they are kept.
int64_t shard_rows_bytes(const TableConfig& table, const Block& block, int64_t row_alignment);

// int32 unless the table has too many rows for that.
ScalarType remapping_type(const TableConfig& table);

// Room for the ids that travel to a shard and the outputs that travel back, for `max_in_flight`
// batches with twice the expected ids, from every rank that has batches. A shard that reads the
// caller's ids and writes the caller's output in place needs none: on a CPU in one process that is
// every shard, and across processes a replica of a table that every rank has. `replicas` is the
// number of a replicated table's copies, or 0 for one on every rank.
int64_t shard_buffer_bytes(const TableConfig& table, ShardingType type, const Block& block,
                           const Topology& topology, int64_t batch_size, int replicas = 0);

struct Footprint {
  int64_t table_bytes = 0;
  int64_t buffer_bytes = 0;
  int64_t cached_row_bytes = 0;  // Of table_bytes: the slots of row caches, which can be given up.
  int64_t host_bytes = 0;        // Rows that spill to the host. They are no part of the total.

  int64_t total_bytes() const { return saturating_add(table_bytes, buffer_bytes); }
  Footprint& operator+=(const Footprint& other);
};

Footprint shard_footprint(const TableConfig& table, ShardingType type, const Shard& shard,
                          const Topology& topology, int64_t batch_size, int replicas = 0);

// By rank.
std::vector<Footprint> rank_footprints(const Model& model, const Topology& topology,
                                       const Placement& placement);

}  // namespace shardwright
