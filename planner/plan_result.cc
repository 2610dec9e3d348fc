#include "shardwright/planner/plan_result.h"

#include <fmt/format.h>

namespace shardwright {

double certified_gap(const PlanEstimate& estimate) {
  if (estimate.score_ms <= estimate.lower_bound_ms) return 0;
  return estimate.score_ms / estimate.lower_bound_ms - 1;
}

double score_lost(const PlanResult& result) {
  const double score_ms = result.plan->estimate->score_ms;
  const double other_ms = result.movement ? result.movement->fresh_score_ms : result.best_score_ms;
  return score_ms > other_ms ? score_ms / other_ms - 1 : 0;
}

std::string describe_no_plan(const PlanResult& result) {
  const bool proved = result.verdict == Verdict::kImpossible;
  std::string text = fmt::format("no plan fits ({}): {}\n  Options {}: {}.",
                                 proved ? "proved impossible" : "none found, not proved impossible",
                                 result.diagnosis.cause, proved ? "ruled out" : "searched",
                                 result.options_covered);
  if (!proved) text += "\n  More effort (--effort) may find a plan, or the proof.";
  if (result.diagnosis.remedies.empty())
    return text + "\n  No single change that was tried gave a plan.";
  text += "\n  Each of these was tried, and gives a plan:";
  for (const Remedy& remedy : result.diagnosis.remedies) text += "\n    - " + remedy.text;
  return text;
}

}  // namespace shardwright
