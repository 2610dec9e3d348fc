#include "shardwright/planner/planner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "shardwright/core/error.h"
#include "shardwright/core/footprint.h"
#include "shardwright/core/text.h"
#include "shardwright/planner/diagnosis.h"
#include "shardwright/planner/layout.h"
#include "shardwright/planner/merged_ties.h"
#include "shardwright/planner/previous_plan.h"
#include "shardwright/planner/remedies.h"
#include "shardwright/planner/review.h"
#include "shardwright/planner/search.h"
#include "shardwright/planner/spilling.h"
#include "shardwright/planner/world_size.h"

namespace shardwright {
namespace {

using planning::Goal;
using planning::Problem;

std::string describe_options(const Model& model, const PlannerOptions& options,
                             int64_t coarsest_step) {
  const bool colocates = std::ranges::any_of(list_tables(model), [](TableRef table) {
    return table.config->constraints.colocate.has_value();
  });
  const int64_t step = planning::column_multiple_of(options.cost_model);
  std::string widths = step > 1 ? fmt::format("multiples of {}", step) : "any widths";
  if (coarsest_step > step) widths += fmt::format(" (in steps of up to {})", coarsest_step);
  return fmt::format(
      "table_wise; column_wise in {} from min_partition up; {}; one shard of a table to a rank; "
      "{}within the constraints{}",
      widths,
      options.needs_torchrec_plan()
          ? "row_wise evenly over all ranks; only what TorchRec can execute"
          : "row_wise in any heights on any ranks; data_parallel on all allowed ranks",
      colocates ? "colocated tables whole; " : "",
      options.pinned ? " and around the pinned tables" : "");
}

void warn_of_spread_limit(PlanResult& result) {
  const double gap = result.best_score_ms / result.plan->estimate->lower_bound_ms - 1;
  if (gap <= 0) return;
  result.warnings.push_back(fmt::format(
      "to keep the plan small, the search stopped giving tables a shard on every rank at its limit "
      "of {} such shards, or {} for tables that are too slow otherwise. The lower bound has no "
      "such limit, so this costs at most {:.2f}%",
      planning::kMostSpreadShards, planning::kMostNeededSpreadShards, std::ceil(gap * 1e4) / 100));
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
  return planning::search_plan(model, topology, options, Goal::kAnyPlan).lower_bound_ms;
}

double bound_with_spill(const Model& model, const Model& searched, const Topology& topology,
                        const PlannerOptions& options) {
  const bool sums_ranks =
      make_cost_model(options.cost_model, topology, searched)->ranks_share_threads();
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
  if (solve(smallest, options.effort, Goal::kAnyPlan).solution) {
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

PlanResult explain_no_plan(const Model& model, const Topology& topology, PlannerOptions options,
                           double bound_ms) {
  options.previous.reset();
  const bool may_spill = planning::may_spill(topology, options);
  const bool proved = !may_spill && bound_ms == planning::kInfinity;
  const planning::Obstacle obstacle =
      may_spill ? find_obstacle_to_spill(model, topology, options)
                : find_obstacle(planning::make_problem(model, topology, options));
  PlanResult result{.verdict = proved ? Verdict::kImpossible : Verdict::kNotFound,
                    .diagnosis = {obstacle.cause, obstacle.shortfall_bytes,
                                  planning::find_remedies(model, topology, options, obstacle)}};
  state_shortfall(obstacle, result.diagnosis);
  return result;
}

// Under TorchRec's byte count a plan may pass that the real one refuses. It must not refuse itself.
void record_purpose(const Model& model, const Topology& topology, const Placement& placement,
                    ShardingPlan& plan) {
  plan.batch_size = model.batch_size;
  plan.topology = recorded_topology(topology);
  const std::vector<Footprint> real = rank_footprints(model, topology, placement);
  for (int rank = 0; rank < topology.world_size; ++rank) {
    if (real[rank].total_bytes() > topology.capacity_bytes(rank))
      plan.topology->memory_bytes.clear();
  }
}

}  // namespace

void check_planner_options(const PlannerOptions& options) {
  if (!(options.effort > 0 && options.effort <= kMaxEffort)) {
    refuse("effort is {}, but must be above 0 and at most {}", options.effort, kMaxEffort);
  }
  if (const double tolerance = options.effective_tolerance(); !(tolerance >= 0 && tolerance <= 1))
    refuse("tolerance is {}, but must be a share from 0 to 1, such as 0.02 for 2%", tolerance);
}

Topology topology_for_options(Topology topology, const PlannerOptions& options) {
  if (options.previous) topology = topology_for_plan(std::move(topology), *options.previous);
  if (options.pinned) topology = topology_for_plan(std::move(topology), *options.pinned);
  return complete_topology(std::move(topology));
}

PlanResult plan_model(const Model& model, const Topology& topology, const PlannerOptions& options) {
  check_planner_options(options);
  const bool may_spill = planning::may_spill(topology, options);
  const std::optional<planning::MergedTies> merged = planning::merge_ties(model, options);
  const Model& searched = merged ? merged->model : model;
  planning::Found found = planning::search_plan(searched, topology, options, Goal::kBestPlan);
  std::string covered = describe_options(searched, options, found.coarsest_column_step);
  const bool spills = !found.placement && may_spill;
  if (spills) {
    found =
        planning::place_with_spill(searched, topology, options, Goal::kBestPlan).value_or(found);
    covered += "; any shard behind a row cache of any size";
  }
  if (!found.placement) {
    PlanResult result = explain_no_plan(searched, topology, options, found.lower_bound_ms);
    result.options_covered = std::move(covered);
    if (merged) unmerge(*merged, result);
    return result;
  }

  ShardingPlan plan =
      to_plan(model, topology, merged ? unmerged(*merged, *found.placement) : *found.placement);
  found.placement.reset();
  PlanReview review = review_plan(model, topology, plan, options);
  if (!review.violations.empty()) {
    fail(ErrorKind::kInternal, "the planner made an invalid plan: {}", review.violations.front());
  }
  if (spills) {
    found.lower_bound_ms = bound_with_spill(model, searched, topology, options);
  } else if (merged) {
    found.lower_bound_ms = bound_without_memory(model, topology, options);
  }
  const double score_ms = review.estimate.score_ms;
  const double bound_ms = snap_to_score(found.lower_bound_ms, score_ms);
  review.estimate.lower_bound_ms = bound_ms;
  plan.estimate = std::move(review.estimate);
  record_purpose(model, topology, review.placement, plan);
  PlanResult result{Verdict::kPlanned, std::move(plan), std::move(covered),
                    std::move(review.warnings)};
  // Ties, caches and idle ranks can make the plan's score differ from the one that the search saw.
  const double scale = found.score_ms > 0 ? score_ms / found.score_ms : 1;
  result.best_score_ms =
      std::clamp(scale * found.best_score_ms, std::min(bound_ms, score_ms), score_ms);
  if (options.previous) {
    result.movement = planning::measure_movement(
        *make_cost_model(options.cost_model, topology, model), model,
        planning::match_previous(model, *options.previous), review.placement);
    result.movement->fresh_score_ms = scale * found.fresh_score_ms;
  }
  if (found.met_spread_limit) warn_of_spread_limit(result);
  if (topology.spill != Spill::kNone && !may_spill) {
    result.warnings.push_back(fmt::format(
        "spill is {}, but no memory is given, so every table counts as fitting", topology.spill));
  }
  return result;
}

std::optional<int> count_ranks_worth_using(const Model& model, const Topology& topology,
                                           const PlannerOptions& options,
                                           const PlanResult& result) {
  if (!may_stay_idle(options.cost_model, topology)) return std::nullopt;
  const std::optional<planning::MergedTies> merged = planning::merge_ties(model, options);
  constexpr double kLeastGain = 0.02;
  const double limit_ms =
      std::max(result.plan->estimate->score_ms, result.best_score_ms * (1 + kLeastGain));
  return planning::fewest_ranks_within(merged ? merged->model : model, topology, options,
                                       *result.plan, limit_ms);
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
