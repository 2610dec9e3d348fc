// What a caller may ask of the planner.

#pragma once

#include <array>
#include <optional>

#include "shardwright/core/enum_names.h"
#include "shardwright/core/plan.h"

namespace shardwright {

enum class CostModelKind {
  kInference,  // Shardwright's own runtime, in the topology's way of serving.
  kTorchRec,   // TorchRec's estimators, for comparison. It implies `torchrec_compatible`.
};
constexpr auto enum_names(CostModelKind) { return std::array{"inference", "torchrec"}; }

inline constexpr double kMaxEffort = 10'000;

struct PlannerOptions {
  CostModelKind cost_model = CostModelKind::kInference;
  // Multiplies the count of work after which the search stops. Above 0, and at most kMaxEffort.
  double effort = 1;
  // Propose only plans that TorchRec executes correctly.
  bool torchrec_compatible = false;
  // The tables that this names stay where it puts them; the rest are planned around them.
  std::optional<ShardingPlan> pinned;
};

}  // namespace shardwright
