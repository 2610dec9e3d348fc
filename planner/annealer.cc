#include "shardwright/planner/annealer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "shardwright/planner/local_search.h"

namespace shardwright::planning {
namespace {

// The constants in this file were chosen on public table lists with perturbed sizes, dims, pooling
// factors and ranks. Scores there moved by under 1% when any one was changed threefold.
constexpr int kStagesPerRound = 64;
constexpr double kCoolingPerStage = 0.945;

// Rounds alternate between these.
struct Mood {
  double ambition;  // Where the target lies, from the best score (0) to the bound (1).
  double heat;      // The first temperature, as a share of the gap.
};
constexpr std::array<Mood, 2> kMoods = {{{0.45, 0.25}, {0.15, 0.08}}};

class Annealer {
 public:
  Annealer(Layout layout, Solution best, const Aim& aim, Budget& budget)
      : problem_(layout.problem()),
        best_(std::move(best)),
        aim_(aim),
        budget_(budget),
        search_(std::move(layout), has_plan() ? best_.score_ms : aim.bound_ms, aim.prices, budget) {
    best_.items = search_.layout().assignments();
  }

  Solution run() && {
    const double round_work = budget_.left() / aim_.most_rounds;
    int idle_rounds = 0;
    for (int round = 0; !done() && idle_rounds < patience(); ++round) {
      const double before_ms = best_.score_ms;
      const double gap_ms = before_ms - aim_.bound_ms;
      if (has_plan()) search_.restore_from(best_.items);
      run_round(kMoods[round % kMoods.size()], round_work);
      const bool progressed = before_ms - best_.score_ms >
                              std::max(0.02 * gap_ms, 3 * (aim_.enough_ms - aim_.bound_ms));
      idle_rounds = progressed ? 0 : idle_rounds + 1;
    }
    return std::move(best_);
  }

 private:
  bool has_plan() const { return best_.score_ms < kInfinity; }
  bool done() const {
    return budget_.exhausted() || (has_plan() && best_.score_ms <= aim_.enough_ms);
  }
  double gap() const {
    return has_plan() ? (best_.score_ms - aim_.bound_ms) * search_.shares_per_ms() : 0.05;
  }

  // How many rounds in a row may bring little: more, the more there could be to gain.
  int patience() const { return gap() < 0.02 ? 2 : gap() < 0.05 ? 6 : aim_.most_rounds; }

  void run_round(Mood mood, double work) {
    StrainWeights& weights = search_.weights();
    ambition_ = mood.ambition;
    weights.temperature = mood.heat * std::min(gap(), 0.1);
    retarget();
    for (int stage = 0; stage < kStagesPerRound; ++stage) {
      const double end = budget_.spent() + work / kStagesPerRound;
      while (budget_.spent() < end && !done()) {
        if (search_.step()) keep_if_best();
      }
      weights.temperature *= kCoolingPerStage;
      search_.adapt_memory_weight();
    }
  }

  void retarget() {
    const bool chases_time = has_plan() && !problem_.sums_ranks;
    search_.weights().work = !has_plan() ? 0.001 : problem_.sums_ranks ? 1 : 0.5;
    search_.aim_at(chases_time ? std::lerp(best_.score_ms, aim_.bound_ms, ambition_) : kInfinity,
                   to_beat_ms());
  }

  double to_beat_ms() const { return best_.score_ms * (1 - 1e-7); }

  void keep_if_best() {
    if (!search_.fits_memory() || search_.has_slow_rank()) return;
    const double score_ms = search_.layout().score_ms();
    budget_.spend(problem_.world_size());
    if (score_ms >= to_beat_ms()) return;
    best_.score_ms = score_ms;
    search_.save_to(best_.items);
    retarget();
  }

  const Problem& problem_;
  Solution best_;
  const Aim& aim_;
  Budget& budget_;
  LocalSearch search_;
  double ambition_ = 0;  // Where the target lies, from the best score (0) to the bound (1).
};

}  // namespace

std::optional<Solution> repair_memory(Layout layout, Budget& budget) {
  const Aim aim{layout.score_ms(), kInfinity};
  Solution found = Annealer(std::move(layout), {}, aim, budget).run();
  if (found.score_ms == kInfinity) return std::nullopt;
  return found;
}

Solution anneal(const Problem& problem, Solution start, const Aim& aim, Budget& budget) {
  Layout layout(problem, start);
  return Annealer(std::move(layout), std::move(start), aim, budget).run();
}

}  // namespace shardwright::planning
