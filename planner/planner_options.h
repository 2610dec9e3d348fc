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
  kFleet,      // The CPU time of shard servers, behind a front end that holds no tables.
};
constexpr auto enum_names(CostModelKind) { return std::array{"inference", "torchrec", "fleet"}; }

inline constexpr double kMaxEffort = 10'000;
inline constexpr double kDefaultTolerance = 0.05;
// How far a plan made from a previous one may score above a fresh one, as a share of that.
inline constexpr double kMostLossForStability = 0.025;

struct PlannerOptions {
  CostModelKind cost_model = CostModelKind::kInference;
  // Multiplies the count of work after which the search stops. Above 0, and at most kMaxEffort.
  double effort = 1;
  // Propose only plans that TorchRec executes correctly.
  bool torchrec_compatible = false;
  // The tables that this names stay where it puts them; the rest are planned around them.
  std::optional<ShardingPlan> pinned;
  // The share of the best score that may be given up for fewer bytes and shards, from 0 to 1.
  std::optional<double> tolerance;
  // A plan in use, of which few bytes should move. Its tables and its world size may differ.
  std::optional<ShardingPlan> previous;

  bool needs_torchrec_plan() const {
    return torchrec_compatible || cost_model == CostModelKind::kTorchRec;
  }
  double effective_tolerance() const {
    return tolerance.value_or(cost_model == CostModelKind::kTorchRec ? 0 : kDefaultTolerance);
  }
};

}  // namespace shardwright
