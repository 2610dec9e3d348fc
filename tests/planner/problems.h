// Small models and topologies for the planner's tests.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardwright/core/plan.h"
#include "shardwright/planner/planner_options.h"

namespace shardwright {

inline constexpr int64_t kMegabyte = 1'000'000;

// A table that stores this many megabytes on a CPU, in rows of 64 bytes.
TableConfig sized_table(std::string name, int64_t megabytes, Constraints constraints = {});

Constraints only(ShardingType type);

Model model_of(std::vector<TableConfig> tables, int64_t batch_size = 512);

// CPU ranks in one process, which need no buffers. 0 megabytes means unlimited.
Topology cpu_ranks(int world_size, int64_t megabytes = 0);

// One process for each GPU, with no limit on memory.
Topology gpu_ranks(int world_size);

struct TestProblem {
  Model model;
  Topology topology;
  PlannerOptions options;
};

// Up to 5 tables on up to 4 ranks, with any cost model, way of serving, constraints and pins, and
// memory near the edge of what fits. No table has more than `most_rows` rows.
TestProblem random_problem(uint64_t seed, int64_t most_rows);

}  // namespace shardwright
