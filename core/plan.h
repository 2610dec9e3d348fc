// A sharding plan in its two forms: as people and files state it (ShardingPlan), and as the
// planner and the engine work with it (Placement). check_plan() leads from the first to the second.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardwright/core/model.h"
#include "shardwright/core/topology.h"

namespace shardwright {

// A row range by a column range of a table.
struct Block {
  int64_t row_offset = 0;
  int64_t column_offset = 0;
  int64_t rows = 0;
  int64_t columns = 0;

  bool operator==(const Block&) const = default;
};

// Where a shard's rows are kept. A shard that spills has only a row cache in its rank's memory.
struct ShardStorage {
  Spill spill = Spill::kNone;
  int64_t cache_bytes = 0;  // With the cache's index.

  bool spills() const { return spill != Spill::kNone; }
  bool operator==(const ShardStorage&) const = default;
};

struct TableSharding {
  std::string module_path = "ebc";
  std::string table;
  ShardingType sharding_type = ShardingType::kTableWise;
  std::vector<int> ranks;     // Shard i goes to ranks[i]. If replicated, empty means every rank.
  std::vector<Block> shards;  // Empty: as even_shards() cuts them.
  std::vector<ShardStorage> storage;  // One for each shard, or one for all. Empty: none spills.

  bool operator==(const TableSharding&) const = default;
};

struct RankEstimate {
  double time_ms = 0;
  int64_t bytes = 0;

  bool operator==(const RankEstimate&) const = default;
};

// What the planner expects of a plan. It is written for the reader, and never read back.
struct PlanEstimate {
  double score_ms = 0;
  double lower_bound_ms = 0;
  std::vector<RankEstimate> ranks;
  double predicted_ms = 0;  // Of a call in which ranks wait for each other. 0: not predicted.

  bool operator==(const PlanEstimate&) const = default;
};

// How many servers carry a plan's load. `capacity` finds it, and the manifests read it.
struct FleetSize {
  int replicas = 1;            // Of each rank. Each has a machine.
  int front_ends = 0;          // They share those machines. 0: each server has the whole model.
  int cores = 1;               // Of a machine.
  int threads = 1;             // That share the lookups of one request.
  double front_end_share = 0;  // Of a machine's work.

  bool operator==(const FleetSize&) const = default;
};

// May be wrong in any way until check_plan() has passed it.
struct ShardingPlan {
  std::vector<TableSharding> tables;
  int world_size = 0;         // 0: unstated.
  int64_t row_alignment = 0;  // The topology's, when the plan was made.
  std::optional<PlanEstimate> estimate;

  // What the plan was made for. Loading weights takes nothing from these.
  std::optional<Topology> topology;  // As recorded_topology() gives it.
  int64_t batch_size = 0;            // 0: unstated.
  std::optional<FleetSize> fleet;

  bool operator==(const ShardingPlan&) const = default;
};

// A block on a rank. Every sharding type is a list of these. A column shard repeats the whole row's
// scale and bias; it is never requantized.
struct Shard : Block {
  int rank = 0;
  ShardStorage storage;

  bool operator==(const Shard&) const = default;
};

struct TablePlacement {
  ShardingType sharding_type = ShardingType::kTableWise;
  std::vector<Shard> shards;

  bool spills() const;
  bool operator==(const TablePlacement&) const = default;
};

// By table index.
using Placement = std::vector<TablePlacement>;

Block whole_block(const TableConfig& table);

// Of the `bytes` that a table takes `now`, those that their ranks did not hold `before` in the same
// kind of storage, and so must load.
int64_t loaded_bytes(const TablePlacement& before, const TablePlacement& now, int64_t bytes);

// One shard for each entry of `ranks`. Row shards hold ceil(rows / n) until the rows run out, so 5
// rows on 4 ranks are 2, 2, 1, 0. Columns split as evenly as they can, wider first: 3, 3, 2, 2.
std::vector<Shard> even_shards(const TableConfig& table, ShardingType type,
                               std::span<const int> ranks);

// States every shard of `placement`.
ShardingPlan to_plan(const Model& model, const Topology& topology, const Placement& placement);

// A completed topology as a plan records it. It has no world size, which is the plan's own, and
// states nothing that would only hold for that world size.
Topology recorded_topology(Topology topology);

// Completes a topology that is to run `plan`. A world size that neither states is the plan's
// highest rank plus one. The row alignment is the wider of the two.
Topology topology_for_plan(Topology topology, const ShardingPlan& plan);

}  // namespace shardwright
