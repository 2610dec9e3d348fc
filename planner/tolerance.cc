#include "shardwright/planner/tolerance.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "shardwright/planner/annealer.h"
#include "shardwright/planner/greedy.h"
#include "shardwright/planner/phase_balance.h"
#include "shardwright/planner/previous_plan.h"
#include "shardwright/planner/refiner.h"
#include "shardwright/planner/simplify.h"
#include "shardwright/planner/solve.h"

namespace shardwright::planning {
namespace {

// Of each step, at effort 1. Tiny problems have few layouts, and huge ones must still be quick.
Budget budget_for(const Problem& problem, double effort) {
  const double items = problem.item_count();
  return Budget(effort * std::min(1e4 * items * std::min(items, 30.0), 8e6 + 1.2e3 * items));
}

// Around the `kept` items, the others lie whole wherever time and memory allow.
Layout place_plainly(const Problem& problem, double limit_ms, const std::vector<Assignment>* kept) {
  const Advice all_whole{std::vector<Shape>(problem.spaces.size()),
                         std::vector<Load>(problem.ranks.size(), {.ms = 1})};
  Budget unlimited(kInfinity);
  return place_greedily(problem, all_whole, {.target_ms = limit_ms, .kept = kept}, unlimited);
}

void keep_cheaper(const Problem& problem, const Preference& preference,
                  std::optional<Solution> solution, Choice& choice) {
  const double price = solution ? price_of(preference, problem, *solution) : kInfinity;
  if (price < choice.price) choice = {*std::move(solution), price};
}

bool is_all_whole(const Solution& solution) {
  return std::ranges::count(solution.items, Cut::kWhole, &Assignment::cut) ==
         std::ssize(solution.items);
}

bool is_all_spread(const Solution& solution) {
  return std::ranges::count(solution.items, Cut::kSpread, &Assignment::cut) ==
         std::ssize(solution.items);
}

// Local search seldom undoes a large spread, since that changes every rank at once. So this solves
// again, with only tables up to some size allowed to spread, and bisects on that size.
std::optional<Solution> without_large_spreads(const Problem& problem, const Solution& solution,
                                              double limit_ms, double effort) {
  const auto added_bytes = [&](const SearchSpace& space) {
    double bytes = -static_cast<double>(space.whole->bytes);
    for (const Spread::Run& run : space.spread->runs)
      bytes += static_cast<double>(run.cost.bytes) * (run.end - run.begin);
    return bytes;
  };
  std::vector<double> sizes = {0};
  for (int item = 0; item < problem.item_count(); ++item) {
    const SearchSpace& space = problem.space_of(item);
    if (solution.items[item].cut == Cut::kSpread && space.whole)
      sizes.push_back(std::max(added_bytes(space), 0.0));
  }
  std::ranges::sort(sizes);
  std::vector<double> totals(sizes.size());
  std::partial_sum(sizes.begin(), sizes.end(), totals.begin());
  const double negligible_bytes = 0.03 * mean_item_bytes(problem) * problem.item_count();

  std::optional<Solution> found;
  // The smallest spreads are always allowed. From `enough` on, the limit is known to be met.
  auto first = std::ranges::upper_bound(totals, negligible_bytes) - totals.begin() - 1;
  auto enough = std::ssize(sizes) - 1;
  for (int tries = std::clamp(3000 / (problem.item_count() + problem.world_size()), 0, 4);
       tries > 0 && first < enough; --tries) {
    const auto allowed = found || tries < 4 ? std::midpoint(first, enough) : first;
    Problem fewer = problem;
    for (SearchSpace& space : fewer.spaces) {
      if (space.spread && space.whole && added_bytes(space) > sizes[allowed]) space.spread.reset();
    }
    Outcome outcome = solve(fewer, effort, Goal::kBestPlan, {limit_ms, limit_ms});
    if (outcome.solution && outcome.solution->score_ms <= limit_ms) {
      found = std::move(outcome.solution);
      enough = allowed;
    } else {
      first = allowed + 1;
    }
  }
  return found;
}

}  // namespace

Choice choose_frugal(double effort, const Problem& problem, const Solution& best, double limit_ms) {
  const Frugality frugality(problem);
  Choice fastest{best, price_of(frugality, problem, best)};
  Choice choice = fastest;
  const auto refine_from = [&](Layout start) {
    Budget work = budget_for(problem, effort);
    const std::optional<Solution> refined = refine(std::move(start), frugality, limit_ms, work);
    if (refined)
      keep_cheaper(problem, frugality, simplify_within(problem, *refined, limit_ms), choice);
  };
  keep_cheaper(problem, frugality, simplify_within(problem, best, limit_ms), choice);
  if (!is_all_whole(choice.solution)) refine_from(place_plainly(problem, limit_ms, nullptr));
  keep_cheaper(problem, frugality,
               without_large_spreads(problem, choice.solution, limit_ms, effort), choice);
  if (!is_all_whole(choice.solution)) refine_from(Layout(problem, choice.solution));

  Budget work(budget_for(problem, effort).left() / 4);
  choice.solution = balance_phases(problem, choice.solution, limit_ms, work);
  // The score charges every exchange. If replicas leave nothing to send, most do not take place.
  if (is_all_spread(best) &&
      predict_ms(problem, choice.solution) * best.score_ms > predict_ms(problem, best) * limit_ms)
    return fastest;
  return choice;
}

Choice choose_stable(double effort, const Placement& previous, const Problem& problem,
                     const Solution& best, double limit_ms) {
  const Stability stability(problem, previous);
  const Layout kept = place_plainly(problem, limit_ms, &stability.kept());
  Choice choice{{}, kInfinity};
  const auto refine_from = [&](Layout start) {
    Budget work = budget_for(problem, 2 * effort);
    keep_cheaper(problem, stability, refine(std::move(start), stability, limit_ms, work), choice);
  };
  const bool still_serves = kept.fits_memory() && kept.score_ms() <= limit_ms;
  if (still_serves && kept.assignments() == stability.kept()) {
    keep_cheaper(problem, stability, kept.solution(), choice);
    return choice;
  }
  refine_from(kept);
  if (choice.price < kInfinity) return choice;

  // The limit is hard to reach, so that comes first, and then what can go back does.
  Budget work = budget_for(problem, 2 * effort);
  std::optional<Solution> start = kept.fits_memory() ? kept.solution() : repair_memory(kept, work);
  if (start) start = anneal(problem, *std::move(start), {best.score_ms, limit_ms}, work);
  if (!start || start->score_ms > limit_ms) start = best;
  keep_cheaper(problem, stability, start, choice);
  refine_from(Layout(problem, *start));
  return choice;
}

}  // namespace shardwright::planning
