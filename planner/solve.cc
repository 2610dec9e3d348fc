#include "shardwright/planner/solve.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "shardwright/planner/annealer.h"
#include "shardwright/planner/exhaustive.h"
#include "shardwright/planner/greedy.h"
#include "shardwright/planner/lower_bound.h"
#include "shardwright/planner/search_rng.h"
#include "shardwright/planner/simplify.h"

namespace shardwright::planning {
namespace {

// Gaps here are shares of the part of the score that a plan can change.
constexpr double kCloseEnough = 3e-4;  // The search stops, at effort 1.
constexpr double kNearMiss = 0.02;     // Better mended than rebuilt.
constexpr double kFarOff = 0.05;       // Worth several times the usual work.

constexpr int kMostGreedyAttempts = 64;
constexpr int kMostRestarts = 8;
constexpr int kMostItemsForWideGaps = 1000;
// Past this, the work stops growing and there are no restarts, so that any model takes seconds.
constexpr int kLargeModelItems = 2500;

// Each step's work at effort 1, in the units of Budget: a fixed part, and a part for each item.
struct Allowance {
  double fixed;
  double per_item;
};
constexpr Allowance kFirstBound = {2e6, 2e3};
constexpr Allowance kTighterBound = {2e6, 1e3};
constexpr Allowance kLastBound = {1e7, 2e3};
constexpr Allowance kBranching = {6e7, 0};
constexpr Allowance kGreedy = {1e7, 8e3};
constexpr Allowance kRepair = {1e7, 5e3};
constexpr Allowance kAnnealing = {2e7, 8e3};
constexpr Allowance kRestart = {3e6, 1e3};
constexpr Allowance kLongRestart = {1.2e7, 4e3};
constexpr Allowance kGlance = {5e5, 0};  // An exhaustive search that settles the tiniest problems.
constexpr Allowance kExhaustive = {3e7, 0};

class Solver {
 public:
  Solver(const Problem& problem, double effort, Cutoffs cutoffs)
      : problem_(problem), effort_(effort), cutoffs_(cutoffs), bound_(problem) {}

  Outcome run(Goal goal) && {
    Budget work = budget_for_bound(kFirstBound);
    bound_.establish(work);
    if (!is_impossible() && !is_cut_off()) find_any_plan();
    if (!has_plan()) return {std::nullopt, bound_ms()};
    if (goal == Goal::kBestPlan) improve();
    return {std::move(best_), bound_ms(), met_spread_limit_};
  }

 private:
  void find_any_plan() {
    Budget work = budget(kGreedy);
    Layout balanced =
        try_greedy({.target_ms = above_bound_ms(0.01), .loyalty = 3, .spreads = {0.9}}, 1, work);
    if (has_plan()) return;
    // With time out of the way, nothing is cut or copied but for memory.
    GreedyStyle style{.target_ms = above_bound_ms(1e3), .spreads = {0}};
    Layout frugal = try_greedy(style, 1e3, work);
    for (const double share : {1.0, 0.5, 0.2, 0.05, 0.0}) {
      if (has_plan() || !problem_.rules.torchrec_compatible) break;
      style.spreads.split_above = share;
      try_greedy(style, 1e3, work);
    }
    if (!has_plan()) tighten_bound(kTighterBound);
    if (!has_plan()) exhaust(kGlance);
    if (!has_plan()) repair(std::move(balanced));
    if (!has_plan()) repair(std::move(frugal));
    if (!has_plan()) exhaust(kExhaustive);
  }

  void improve() {
    follow_links();
    vary_greedy();
    exhaust(kGlance);
    if (!is_close_enough() && !is_large()) tighten_bound(kTighterBound);
    if (!is_close_enough()) anneal_from(best_, kAnnealing, 16);
    if (!is_within(kFarOff)) tighten_bound(is_large() ? kTighterBound : kLastBound);
    exhaust(kExhaustive);
    if (!is_large()) restart_annealing(kFarOff, kRestart);
    if (!is_within(kNearMiss) && !problem_.rules.torchrec_compatible) close_wide_gap();
    met_spread_limit_ |= Layout(problem_, best_).has_met_spread_limit();
    best_ = simplify(problem_, best_);
  }

  Layout try_greedy(GreedyStyle style, double memory_price_scale, Budget& work) {
    const Advice advice = bound_.advise(style.target_ms, memory_price_scale, work);
    Layout layout = place_greedily(problem_, advice, style, work);
    if (layout.fits_memory() && layout.score_ms() < best_.score_ms) {
      best_ = layout.solution();
      met_spread_limit_ = layout.has_met_spread_limit();
    }
    return layout;
  }

  // `reach` is where to aim, from the bound (0) to the best score (1).
  Layout try_random_greedy(double reach, Budget& work) {
    const auto small = [&] {
      const double share = rng_.unit();
      return share * share;
    };
    GreedyStyle style{std::lerp(bound_ms(), best_.score_ms, reach), rng_.chance(0.6)};
    if (rng_.chance(0.5)) style.headroom = 0.2 * rng_.unit();
    if (rng_.chance(0.7)) style.loyalty = 30 * small();
    style.spreads.most_fullness = 1 - 0.4 * small();
    if (problem_.rules.torchrec_compatible && !is_within(kFarOff) && rng_.chance(0.5)) {
      style.spreads.split_above = 3 * rng_.unit();
      style.spreads.most_split = 1 + static_cast<int>(rng_.exponential());
    }
    return try_greedy(style, rng_.chance(0.5) ? 1 : 0.5 + rng_.exponential(), work);
  }

  void follow_links() {
    if (bound_.link_count() == 1 || problem_.rules.torchrec_compatible) return;
    Budget work = budget(kGreedy);
    for (const double gap : {0.01, 0.03, 0.07, 0.15}) {
      if (is_within(gap) || work.exhausted()) return;
      try_greedy({.target_ms = above_bound_ms(gap), .loyalty = 10, .follows_links = true}, 1, work);
    }
  }

  void vary_greedy() {
    Budget work = budget(kGreedy);
    for (int attempt = 0; attempt < kMostGreedyAttempts * effort_; ++attempt) {
      if (is_close_enough() || work.exhausted()) return;
      if (is_within(kFarOff) && work.spent() > work.left() / 3) return;
      if (is_within(kNearMiss) && attempt >= 4) return;
      try_random_greedy(attempt == 0 ? 0.05 : 1.1 * rng_.unit(), work);
    }
  }

  // Annealing seldom changes how the largest tables are cut, and the best greedy layout is not
  // always the one that anneals best.
  void restart_annealing(double gap, Allowance allowance) {
    for (int restart = 0; restart < kMostRestarts && !is_within(gap); ++restart) {
      Budget work = budget(kGreedy);
      const Layout start = try_random_greedy(0.7 * rng_.unit(), work);
      if (start.fits_memory()) anneal_from(start.solution(), allowance, 3);
    }
  }

  // For replicas and dear cuts, as between processes. It is only worth its time on a small model.
  void close_wide_gap() {
    if (problem_.item_count() > kMostItemsForWideGaps) return;
    Budget work = budget(kBranching);
    bound_.branch_on_spreads(best_.score_ms, work);
    restart_annealing(2 * kFarOff, kLongRestart);
  }

  void anneal_from(Solution start, Allowance allowance, int most_rounds) {
    Budget work = budget(allowance);
    const Aim aim{bound_ms(), std::max(above_bound_ms(kCloseEnough / effort_), cutoffs_.enough_ms),
                  most_rounds, bound_.rank_prices()};
    Solution found = anneal(problem_, std::move(start), aim, work);
    if (found.score_ms < best_.score_ms) best_ = std::move(found);
  }

  void repair(Layout overfull) {
    if (is_impossible()) return;
    Budget work = budget(kRepair);
    if (auto repaired = repair_memory(std::move(overfull), work)) best_ = std::move(*repaired);
  }

  void tighten_bound(Allowance allowance) {
    Budget work = budget_for_bound(allowance);
    bound_.tighten(best_.score_ms, work);
  }

  // The work falls with the size, as the hope of finishing does.
  void exhaust(Allowance allowance) {
    if (!is_small(problem_) || is_cut_off() || best_.score_ms <= bound_ms() * (1 + 1e-9)) return;
    const double size = std::max(problem_.item_count() * problem_.world_size() / 32.0, 1.0);
    Budget work = budget({allowance.fixed / (size * size), 0});
    exhaustive_bound_ms_ =
        std::max(exhaustive_bound_ms_, search_exhaustively(problem_, best_, work));
  }

  Budget budget(Allowance allowance) const {
    return Budget(effort_ * (allowance.fixed + allowance.per_item * std::min(problem_.item_count(),
                                                                             kLargeModelItems)));
  }
  // Each class of ranks adds prices to search over. A large model finds them on a sample.
  Budget budget_for_bound(Allowance allowance) const {
    const double links = bound_.link_count();
    return Budget(budget(allowance).left() * (is_large() ? 3 * links : links * links * links));
  }

  double bound_ms() const { return std::max(bound_.ms(), exhaustive_bound_ms_); }
  double above_bound_ms(double gap) const { return bound_ms() + (bound_ms() - fixed_ms_) * gap; }
  bool is_large() const { return problem_.item_count() > kLargeModelItems; }
  bool has_plan() const { return best_.score_ms < kInfinity; }
  bool is_impossible() const { return bound_ms() == kInfinity; }
  bool is_cut_off() const {
    return best_.score_ms <= cutoffs_.enough_ms || bound_ms() > cutoffs_.useless_ms;
  }
  bool is_within(double gap) const { return is_cut_off() || best_.score_ms <= above_bound_ms(gap); }
  bool is_close_enough() const { return is_within(kCloseEnough / effort_); }

  const Problem& problem_;
  double effort_;
  Cutoffs cutoffs_;
  bool met_spread_limit_ = false;
  double fixed_ms_ = std::ranges::min(problem_.ranks, {}, &Rank::base_ms).base_ms;
  LowerBound bound_;
  double exhaustive_bound_ms_ = 0;
  Solution best_;
  SearchRng rng_;
};

}  // namespace

Outcome solve(const Problem& problem, double effort, Goal goal, Cutoffs cutoffs) {
  return Solver(problem, effort, cutoffs).run(goal);
}

}  // namespace shardwright::planning
