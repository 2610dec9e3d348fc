// The planner: from a model and a topology to a plan, with a proof of how good the plan is.
//
// Results depend on the arguments alone, never on the clock. Every function here may be called from
// many threads at once, and expects a completed model and topology.

#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "shardwright/core/model.h"
#include "shardwright/core/plan.h"
#include "shardwright/core/topology.h"
#include "shardwright/planner/planner_options.h"

namespace shardwright {

enum class Verdict {
  kPlanned,
  kImpossible,  // Proved: no plan exists among the options covered.
  kNotFound,    // None found, but not proved impossible.
};
constexpr auto enum_names(Verdict) { return std::array{"planned", "impossible", "not_found"}; }

// Why there is no plan.
struct Diagnosis {
  std::string cause;                  // Names the table or the constraint.
  int64_t shortfall_bytes = 0;        // 0 if memory is not the cause.
  std::vector<std::string> remedies;  // Each one alone was planned, and gave a plan.
};

struct PlanResult {
  Verdict verdict = Verdict::kNotFound;
  std::optional<ShardingPlan> plan;  // With its estimate. Present if the verdict is kPlanned.
  std::string options_covered;       // What the lower bound, or "impossible", ranges over.
  std::vector<std::string> warnings;
  Diagnosis diagnosis;  // Empty if there is a plan.
};

// That no plan fits is a result. Throws if the options, a pinned plan among them, are invalid.
PlanResult plan_model(const Model& model, const Topology& topology,
                      const PlannerOptions& options = {});

// The verdict, the cause and the remedies, on several lines with no final newline.
std::string describe_no_plan(const PlanResult& result);

}  // namespace shardwright
