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

struct PlanResult {
  Verdict verdict = Verdict::kNotFound;
  std::optional<ShardingPlan> plan;  // With its estimate. Present if the verdict is kPlanned.
  std::string options_covered;       // What the lower bound, or "impossible", ranges over.
  std::vector<std::string> warnings;
  Diagnosis diagnosis;  // Empty if there is a plan.
};

// How much slower than the best plan this one can be, as a share of the lower bound.
double certified_gap(const PlanEstimate& estimate);

// The verdict, the cause and the remedies, on several lines with no final newline.
std::string describe_no_plan(const PlanResult& result);

}  // namespace shardwright
