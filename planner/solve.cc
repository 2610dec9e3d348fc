#include "shardwright/planner/solve.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "shardwright/planner/annealer.h"
#include "shardwright/planner/dice.h"
#include "shardwright/planner/exhaustive.h"
#include "shardwright/planner/greedy.h"
#include "shardwright/planner/lower_bound.h"
#include "shardwright/planner/simplify.h"

namespace shardwright::planning {
namespace {

// At effort 1, the search is content with a plan this close to the bound.
constexpr double kCloseEnough = 3e-4;
constexpr int kMostGreedyAttempts = 64;

// Each step's work at effort 1, in the units of Budget: a fixed part, and a part for each item.
struct Allowance {
  double fixed;
  double per_item;
};
constexpr Allowance kFirstBound = {2e6, 2e3};
constexpr Allowance kGreedy = {3e6, 1e3};
constexpr Allowance kRepair = {1e7, 5e3};
constexpr Allowance kAnnealing = {2e7, 8e3};
constexpr Allowance kTighterBound = {2e6, 1e3};
constexpr Allowance kGlance = {5e5, 0};  // An exhaustive search that settles the tiniest problems.
constexpr Allowance kExhaustive = {3e7, 0};

class Solver {
 public:
  Solver(const Problem& problem, double effort)
      : problem_(problem), effort_(effort), bound_(problem) {}

  Outcome run(Goal goal) && {
    Budget for_bound = budget_for_bound(kFirstBound);
    bound_.establish(for_bound);
    if (bound_ms() < kInfinity) find_any_plan();
    if (has_plan() && goal == Goal::kBestPlan) improve();
    if (!has_plan()) return {std::nullopt, bound_ms()};
    return {std::move(best_), bound_ms()};
  }

 private:
  Budget budget(Allowance allowance) const {
    return Budget(effort_ * (allowance.fixed + allowance.per_item * problem_.item_count()));
  }
  // Each class of ranks adds prices to search over.
  Budget budget_for_bound(Allowance allowance) const {
    const double links = bound_.link_count();
    return Budget(budget(allowance).left() * links * links * links);
  }
  bool has_plan() const { return best_.score_ms < kInfinity; }
  double bound_ms() const { return std::max(bound_.ms(), exhaustive_bound_ms_); }
  bool is_optimal() const { return best_.score_ms <= bound_ms() * (1 + 1e-9); }

  // The gap is taken on the part of the score that a plan can change.
  double enough_ms() const { return above_bound_ms(kCloseEnough / effort_); }

  Layout try_greedy(GreedyStyle style, double memory_price_scale, Budget& work) {
    const Advice advice = bound_.advise(style.target_ms, memory_price_scale, work);
    Layout layout = place_greedily(problem_, advice, style, work);
    if (layout.fits_memory() && layout.score_ms() < best_.score_ms) {
      best_ = {layout.assignments(), layout.score_ms()};
    }
    return layout;
  }

  double above_bound_ms(double share) const {
    return bound_ms() + (bound_ms() - fixed_ms_) * share;
  }

  void find_any_plan() {
    Budget for_greedy = budget(kGreedy);
    Layout layout = try_greedy({above_bound_ms(0.01)}, 1, for_greedy);
    if (has_plan()) return;
    // With time out of the way, nothing is cut or copied but for memory.
    Layout frugal = try_greedy({above_bound_ms(1e3), false}, 1e3, for_greedy);
    if (has_plan()) return;

    Budget for_proof = budget(kTighterBound);
    bound_.tighten(kInfinity, for_proof);
    if (bound_ms() < kInfinity) exhaust(kGlance);
    if (has_plan() || bound_ms() == kInfinity) return;
    for (Layout* start : {&layout, &frugal}) {
      Budget for_repair = budget(kRepair);
      if (auto repaired = repair_memory(std::move(*start), for_repair)) {
        best_ = std::move(*repaired);
        return;
      }
    }
    exhaust(kExhaustive);
  }

  void vary_greedy() {
    Budget for_greedy = budget(kGreedy);
    Dice dice;
    for (int attempt = 0; attempt < kMostGreedyAttempts * effort_; ++attempt) {
      if (best_.score_ms <= enough_ms() || for_greedy.exhausted()) break;
      // A near miss is better mended than rebuilt.
      if (attempt >= 4 && best_.score_ms <= above_bound_ms(0.02)) break;
      const double reach = attempt == 0 ? 0.05 : 1.1 * dice.unit();
      GreedyStyle style{std::lerp(bound_ms(), best_.score_ms, reach), dice.chance(0.6)};
      if (dice.chance(0.5)) style.headroom = 0.2 * dice.unit();
      try_greedy(style, dice.chance(0.5) ? 1 : 1 + 2 * dice.exponential(), for_greedy);
    }
  }

  void improve() {
    vary_greedy();
    exhaust(kGlance);
    if (best_.score_ms > enough_ms()) {
      Budget for_proof = budget_for_bound(kTighterBound);
      bound_.tighten(best_.score_ms, for_proof);
    }
    if (best_.score_ms > enough_ms()) {
      Budget for_annealing = budget(kAnnealing);
      best_ = anneal(problem_, std::move(best_), {bound_ms(), enough_ms()}, for_annealing);
    }
    exhaust(kExhaustive);
    best_ = simplify(problem_, best_);
  }

  // The work falls with the size, as the hope of finishing does.
  void exhaust(Allowance allowance) {
    if (!is_small(problem_) || (has_plan() && is_optimal())) return;
    const double size = std::max(problem_.item_count() * problem_.world_size() / 32.0, 1.0);
    Budget work = budget({allowance.fixed / (size * size), 0});
    exhaustive_bound_ms_ =
        std::max(exhaustive_bound_ms_, search_exhaustively(problem_, best_, work));
  }

  const Problem& problem_;
  double effort_;
  LowerBound bound_;
  double exhaustive_bound_ms_ = 0;
  Solution best_;
  double fixed_ms_ = std::ranges::min(problem_.ranks, {}, &Rank::base_ms).base_ms;
};

}  // namespace

Outcome solve(const Problem& problem, double effort, Goal goal) {
  return Solver(problem, effort).run(goal);
}

}  // namespace shardwright::planning
