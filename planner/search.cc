#include "shardwright/planner/search.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>
#include <vector>

#include "shardwright/planner/previous_plan.h"
#include "shardwright/planner/tolerance.h"

namespace shardwright::planning {
namespace {

struct Solved {
  Problem problem;
  Outcome outcome;
};

// A quick look, which spares most large models the making of a problem.
bool could_hold(const Problem& all_ranks, int count) {
  for (const TablePlacement& placed : all_ranks.pinned) {
    if (std::ranges::any_of(placed.shards, [&](const Shard& s) { return s.rank >= count; }))
      return false;
  }
  double bytes = 0;
  for (int rank = 0; rank < count; ++rank) bytes += all_ranks.ranks[rank].room_bytes;
  for (const Item& item : all_ranks.items) {
    const SearchSpace& space = all_ranks.spaces[item.space];
    if (!space.whole) continue;
    int64_t least = space.whole->bytes;
    if (space.columns) least = std::min(least, space.columns->least_total.bytes);
    if (space.spread) least = std::min(least, space.spread->runs[0].cost.bytes);
    bytes -= static_cast<double>(least);
  }
  return bytes >= 0;
}

// Of equal choices, the one on fewer ranks. `choose_in` takes a problem, its best solution and the
// limit.
template <typename ChooseIn>
std::pair<const Problem*, Solution> choose(const std::vector<Solved>& solved, double score_ms,
                                           double share, const ChooseIn& choose_in) {
  // The last digits of a sum depend on its order, and must not take a plan past the share.
  const double limit_ms = score_ms * std::max(1 + share - 1e-9, 1.0);
  const Problem* chosen = nullptr;
  Choice best{{}, kInfinity};
  for (const auto& [problem, outcome] : solved) {
    const std::optional<Solution>& fastest = outcome.solution;
    if (!fastest || fastest->score_ms > limit_ms) continue;
    Choice choice = share > 0 && problem.item_count() > 0 ? choose_in(problem, *fastest, limit_ms)
                                                          : Choice{*fastest};
    if (choice.price > best.price) continue;
    best = std::move(choice);
    chosen = &problem;
  }
  return {chosen, std::move(best.solution)};
}

}  // namespace

Found search_plan(const Model& model, const Topology& topology, const PlannerOptions& options,
                  Goal goal, const CachedShares& shares) {
  const Placement previous =
      options.previous ? match_previous(model, *options.previous) : Placement();
  const double tolerance = options.effective_tolerance();
  const double leeway = (1 + tolerance) * (options.previous ? 1 + kMostLossForStability : 1);
  Found found{.lower_bound_ms = kInfinity, .best_score_ms = kInfinity};
  std::vector<Solved> solved;
  for (const int count : priced_rank_counts(options.cost_model, topology)) {
    if (!solved.empty() && !(solved[0].outcome.solution && could_hold(solved[0].problem, count)))
      break;
    Problem problem = make_problem(model, topology, options, shares, count);
    Outcome outcome =
        solve(problem, options.effort, goal, {.useless_ms = found.best_score_ms * leeway});
    found.lower_bound_ms = std::min(found.lower_bound_ms, outcome.lower_bound_ms);
    if (outcome.solution && outcome.solution->score_ms < found.best_score_ms) {
      found.best_score_ms = outcome.solution->score_ms;
      found.met_spread_limit = outcome.met_spread_limit;
    }
    solved.push_back({std::move(problem), std::move(outcome)});
  }
  for (const SearchSpace& space : solved[0].problem.spaces) {
    if (space.columns)
      found.coarsest_column_step = std::max(found.coarsest_column_step, space.columns->step);
  }
  if (!solved[0].outcome.solution) return found;
  if (goal == Goal::kAnyPlan) {
    found.placement = to_placement(solved[0].problem, *solved[0].outcome.solution);
    return found;
  }

  auto [problem, solution] = choose(solved, found.best_score_ms, tolerance,
                                    std::bind_front(choose_frugal, options.effort));
  found.fresh_score_ms = solution.score_ms;
  if (options.previous) {
    std::tie(problem, solution) =
        choose(solved, found.fresh_score_ms, kMostLossForStability,
               std::bind_front(choose_stable, options.effort, std::cref(previous)));
  }
  found.score_ms = solution.score_ms;
  found.best_score_ms = std::min(found.best_score_ms, solution.score_ms);
  Placement& placement = found.placement.emplace(to_placement(*problem, solution));
  for (int item = 0; options.previous && item < problem->item_count(); ++item) {
    const size_t t = problem->items[item].tables.front();
    if (solution.items[item].cut != Cut::kSpread) follow_previous(previous[t], placement[t]);
  }
  return found;
}

}  // namespace shardwright::planning
