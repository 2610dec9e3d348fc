// What stands in the way of a plan.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardwright/planner/plan_result.h"
#include "shardwright/planner/problem.h"

namespace shardwright::planning {

struct Obstacle {
  enum class Kind {
    kNoOption,  // No amount of memory would help.
    kTooLarge,  // A table, or the tables of some ranks together.
    kPacking,   // Each fits, and so does the total. The shortfall is not known yet.
  };

  Kind kind = Kind::kPacking;
  std::string cause;
  int64_t shortfall_bytes = 0;
  int64_t shortfall_per_rank_bytes = 0;  // No less than this, added to every rank, can help.
  std::vector<size_t> tables;            // Those at fault, if it is not all of them together.
};

// For a problem without a solution: the plainest reason.
Obstacle find_obstacle(const Problem& problem);

// A failure to pack has no shortfall of its own, so this takes it from the remedy of more memory.
void state_shortfall(const Obstacle& obstacle, Diagnosis& diagnosis);

}  // namespace shardwright::planning
