#include "shardwright/planner/planner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "shardwright/core/error.h"
#include "shardwright/core/text.h"
#include "shardwright/planner/diagnosis.h"
#include "shardwright/planner/layout.h"
#include "shardwright/planner/merged_ties.h"
#include "shardwright/planner/remedies.h"
#include "shardwright/planner/review.h"
#include "shardwright/planner/solve.h"
#include "shardwright/planner/spilling.h"
#include "shardwright/planner/world_size.h"

namespace shardwright {
namespace {

using planning::Problem;

std::string describe_options(const Problem& problem, const PlannerOptions& options) {
  int64_t coarsest_step = 1;
  for (const planning::SearchSpace& space : problem.spaces) {
    if (space.columns) coarsest_step = std::max(coarsest_step, space.columns->step);
  }
  const bool colocates = std::ranges::any_of(problem.tables, [](TableRef table) {
    return table.config->constraints.colocate.has_value();
  });
  const int64_t step = problem.rules.column_multiple;
  std::string widths = step > 1 ? fmt::format("multiples of {}", step) : "any widths";
  if (coarsest_step > step) widths += fmt::format(" (in steps of up to {})", coarsest_step);
  return fmt::format(
      "table_wise; column_wise in {} from min_partition up; {}; one shard of a table to a rank; "
      "{}within the constraints{}",
      widths,
      problem.rules.torchrec_compatible
          ? "row_wise evenly over all ranks; only what TorchRec can execute"
          : "row_wise in any heights on any ranks; data_parallel on all allowed ranks",
      colocates ? "colocated tables whole; " : "",
      options.pinned ? " and around the pinned tables" : "");
}

void warn_of_spread_limit(const planning::Solution& solution, const Topology& topology,
                          PlanResult& result) {
  const int64_t spread =
      std::ranges::count(solution.items, planning::Cut::kSpread, &planning::Assignment::cut);
  if (spread * topology.world_size < planning::kMostSpreadShards ||
      spread == std::ssize(solution.items))
    return;
  result.warnings.push_back(
      fmt::format("the search stopped at {} with a shard on every rank, to keep the plan small; "
                  "the lower bound "
                  "has no such limit",
                  counted(spread, "table")));
}

// The solver sums in another order than the estimate does, so an optimal score can differ from its
// bound in the last digits.
double snap_to_score(double bound_ms, double score_ms) {
  return std::abs(bound_ms - score_ms) <= 2e-9 * score_ms ? score_ms : bound_ms;
}

// The search's own bound is for the merged model, whose costs may be higher. But no plan can beat
// the best one that would exist if memory were unlimited.
double bound_without_memory(const Model& model, Topology topology, const PlannerOptions& options) {
  topology.memory_bytes.clear();
  const Problem problem = planning::make_problem(model, topology, options);
  return solve(problem, options.effort, planning::Goal::kAnyPlan).lower_bound_ms;
}

double bound_with_spill(const Model& model, const Model& searched, const Topology& topology,
                        const PlannerOptions& options, bool sums_ranks) {
  const double in_memory_ms = bound_without_memory(model, topology, options);
  const double spill_ms = planning::least_spill_ms(searched, topology);
  return sums_ranks ? in_memory_ms + spill_ms
                    : std::max(in_memory_ms, spill_ms / topology.world_size);
}

// For a model that has no plan although it may spill.
planning::Obstacle find_obstacle_to_spill(const Model& model, const Topology& topology,
                                          const PlannerOptions& options) {
  const Problem smallest = planning::make_smallest_problem(model, topology, options);
  planning::Obstacle obstacle = find_obstacle(smallest);
  if (solve(smallest, options.effort, planning::Goal::kAnyPlan).solution) {
    obstacle = {obstacle.kind,
                fmt::format("the rows that spill need more than a host's {} of host_memory",
                            format_bytes(topology.host_memory_bytes.value_or(0)))};
  } else if (obstacle.kind != planning::Obstacle::Kind::kNoOption) {
    obstacle.cause = "even behind the smallest row caches, " + obstacle.cause;
  }
  return obstacle;
}

void unmerge(const planning::MergedTies& merged, PlanResult& result) {
  if (!merged.is_exact) result.verdict = Verdict::kNotFound;
  for (Remedy& remedy : result.diagnosis.remedies) {
    for (size_t& table : remedy.tables) table = merged.original_of[table];
  }
}

Placement unmerged(const planning::MergedTies& merged, const Placement& placement) {
  Placement each;
  for (const size_t table : merged.merged_of) each.push_back(placement[table]);
  return each;
}

}  // namespace

void check_planner_options(const PlannerOptions& options) {
  if (!(options.effort > 0 && options.effort <= kMaxEffort)) {
    refuse("effort is {}, but must be above 0 and at most {}", options.effort, kMaxEffort);
  }
}

PlanResult plan_model(const Model& model, const Topology& topology, const PlannerOptions& options) {
  check_planner_options(options);
  const bool may_spill = planning::may_spill(topology, options);
  const std::optional<planning::MergedTies> merged = planning::merge_ties(model, options);
  const Model& searched = merged ? merged->model : model;
  const Problem problem = planning::make_problem(searched, topology, options);
  const planning::Outcome outcome = solve(problem, options.effort, planning::Goal::kBestPlan);
  PlanResult result{.options_covered = describe_options(problem, options)};
  std::optional<Placement> placement;
  if (outcome.solution) {
    placement = to_placement(problem, *outcome.solution);
  } else if (may_spill) {
    placement = planning::place_with_spill(searched, topology, options, planning::Goal::kBestPlan);
    result.options_covered += "; any shard behind a row cache of any size";
  }
  if (!placement) {
    const bool proved = !may_spill && outcome.lower_bound_ms == planning::kInfinity;
    result.verdict = proved ? Verdict::kImpossible : Verdict::kNotFound;
    const planning::Obstacle obstacle =
        may_spill ? find_obstacle_to_spill(searched, topology, options) : find_obstacle(problem);
    result.diagnosis = {obstacle.cause, obstacle.shortfall_bytes,
                        planning::find_remedies(searched, topology, options, obstacle)};
    state_shortfall(obstacle, result.diagnosis);
    if (merged) unmerge(*merged, result);
    return result;
  }

  ShardingPlan plan = to_plan(model, topology, merged ? unmerged(*merged, *placement) : *placement);
  PlanReview review = review_plan(model, topology, plan, options);
  if (!review.violations.empty()) {
    fail(ErrorKind::kInternal, "the planner made an invalid plan: {}", review.violations.front());
  }
  double bound_ms = outcome.lower_bound_ms;
  if (!outcome.solution) {
    bound_ms = bound_with_spill(model, searched, topology, options, problem.sums_ranks);
  } else if (merged) {
    bound_ms = bound_without_memory(model, topology, options);
  }
  review.estimate.lower_bound_ms = snap_to_score(bound_ms, review.estimate.score_ms);
  plan.estimate = std::move(review.estimate);
  result.verdict = Verdict::kPlanned;
  result.plan = std::move(plan);
  result.warnings = std::move(review.warnings);
  if (outcome.solution) warn_of_spread_limit(*outcome.solution, topology, result);
  if (topology.spill != Spill::kNone && !may_spill) {
    result.warnings.push_back(fmt::format(
        "spill is {}, but no memory is given, so every table counts as fitting", topology.spill));
  }
  return result;
}

FewestRanks plan_on_fewest_ranks(const Model& model, const Topology& topology,
                                 const PlannerOptions& options) {
  check_planner_options(options);
  const std::optional<planning::MergedTies> merged = planning::merge_ties(model, options);
  const planning::WorldSizes sizes =
      planning::search_world_sizes(merged ? merged->model : model, topology, options, 1);
  Topology chosen = planning::with_world_size(topology, sizes.found.value_or(sizes.first_tried));
  PlanResult result = plan_model(model, chosen, options);
  return {std::move(chosen), merged && !merged->is_exact ? 1 : sizes.proven_minimum,
          std::move(result)};
}

}  // namespace shardwright
