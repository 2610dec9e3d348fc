// What the planner answers.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardwright/core/enum_names.h"
#include "shardwright/core/plan.h"

namespace shardwright {

enum class Verdict {
  kPlanned,
  kImpossible,  // Proved: no plan exists among the options covered.
  kNotFound,    // None found, but not proved impossible.
};
constexpr auto enum_names(Verdict) { return std::array{"planned", "impossible", "not_found"}; }

enum class RemedyKind { kMemory, kWorldSize, kShardingType, kConstraint, kInt4, kOption, kSpill };
constexpr auto enum_names(RemedyKind) {
  return std::array{"memory", "world_size", "sharding_type", "constraint",
                    "int4",   "option",     "spill"};
}

// One change after which the planner did find a plan.
struct Remedy {
  RemedyKind kind = RemedyKind::kMemory;
  std::string text;
  int64_t amount = 0;          // The bytes to add to every rank, or the world size.
  std::vector<size_t> tables;  // The indices of the tables to change.
};

// Why there is no plan.
struct Diagnosis {
  std::string cause;            // Names the table or the constraint.
  int64_t shortfall_bytes = 0;  // 0 if memory is not the cause.
  std::vector<Remedy> remedies;
};

// What a plan changes in the previous one. New tables are not counted.
struct Movement {
  int64_t bytes = 0;   // That ranks did not hold before, and so must load.
  int64_t tables = 0;  // With such bytes.
  int64_t kept_bytes = 0;
  double fresh_score_ms = 0;  // Of the plan that would be made without the previous one.
};

struct PlanResult {
  Verdict verdict = Verdict::kNotFound;
  std::optional<ShardingPlan> plan;  // With its estimate. Present if the verdict is kPlanned.
  std::string options_covered;       // What the lower bound, or "impossible", ranges over.
  std::vector<std::string> warnings;
  Diagnosis diagnosis;       // Empty if there is a plan.
  double best_score_ms = 0;  // Of the fastest plan found, which the tolerance is a share of.
  std::optional<Movement> movement;  // If the options had a previous plan.
};

// How much slower than the best plan this one can be, as a share of the lower bound.
double certified_gap(const PlanEstimate& estimate);

// For a result that has a plan: how far its score is above that of a fresh plan if there was a
// previous one, or else the best found. As a share of that.
double score_lost(const PlanResult& result);

// The verdict, the cause and the remedies, on several lines with no final newline.
std::string describe_no_plan(const PlanResult& result);

}  // namespace shardwright
