#include "shardwright/planner/refiner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "shardwright/planner/local_search.h"

namespace shardwright::planning {
namespace {

// These were chosen on the planner benchmark's problems, with traffic and world sizes changed.
constexpr int kStages = 96;
constexpr int kPolishingStages = 16;  // The last ones, in which no change may break the limit.
// Of an average rank's price against its time.
constexpr double kFirstPriceWeight = 10;
constexpr double kLeastPriceWeight = 1e-3;
constexpr double kFirstTemperature = 4e-3;
constexpr double kCoolingPerStage = 0.95;
constexpr double kMargin = 3e-3;  // How far the target lies below the limit, in shares of a rank.

class Refiner {
 public:
  Refiner(Layout start, const Preference& preference, double limit_ms, Budget& budget)
      : problem_(start.problem()),
        preference_(preference),
        limit_ms_(limit_ms),
        budget_(budget),
        best_{start.assignments()},
        search_(std::move(start), limit_ms, {}, budget, &preference),
        shares_per_byte_(problem_.world_size() /
                         (mean_item_bytes(problem_) * problem_.item_count())) {}

  std::optional<Solution> run() && {
    StrainWeights& weights = search_.weights();
    const double stage_work = budget_.left() / kStages;
    aim_below_limit(kMargin);
    keep_if_best();
    double price_weight = has_solution() ? 0.1 : kFirstPriceWeight;
    double temperature = kFirstTemperature;
    for (int stage = 0; stage < kStages && best_price_ > 0; ++stage) {
      const bool polishes = has_solution() && stage >= kStages - kPolishingStages;
      if (polishes) {
        search_.restore_from(best_.items);
        aim_below_limit(0);
        price_weight = problem_.sums_ranks ? price_weight * 2 : 1e-6;
      }
      weights.work = problem_.sums_ranks ? 1 : polishes ? 0 : 0.1;
      weights.price = price_weight * shares_per_byte_;
      weights.temperature = polishes ? 0 : temperature * std::min(1 / price_weight, 1.0);
      run_stage(stage_work);
      price_weight = std::clamp(price_weight * (met_limit_ ? 1.3 : 0.6), kLeastPriceWeight, 1e3);
      temperature *= kCoolingPerStage;
      search_.adapt_memory_weight();
    }
    return has_solution() ? std::optional(std::move(best_)) : std::nullopt;
  }

 private:
  bool has_solution() const { return best_price_ < kInfinity; }

  void aim_below_limit(double shares) {
    const double per_ms = search_.shares_per_ms();
    const double target_ms = limit_ms_ - (per_ms > 0 ? shares / per_ms : 0);
    search_.aim_at(problem_.sums_ranks ? kInfinity : target_ms,
                   std::nextafter(limit_ms_, kInfinity));
  }

  // Random steps seldom lead back to where an item would best be, so some of the work is for that.
  void run_stage(double work) {
    met_limit_ = false;
    const double start = budget_.spent();
    while (budget_.spent() < start + 0.7 * work) {
      if (search_.step()) keep_if_best();
    }
    for (int tried = 0; tried < problem_.item_count() && budget_.spent() < start + work; ++tried) {
      next_item_ = (next_item_ + 1) % problem_.item_count();
      const Assignment* const ideal = preference_.ideal(next_item_);
      if (ideal != nullptr && *ideal != search_.layout().assignments()[next_item_] &&
          search_.try_assignment(next_item_, *ideal))
        keep_if_best();
    }
    keep_if_best();
  }

  void keep_if_best() {
    if (!search_.fits_memory() || search_.has_slow_rank()) return;
    if (met_limit_ && search_.price() >= best_price_) return;
    const double score_ms = search_.layout().score_ms();
    budget_.spend(problem_.world_size() / 4.0);
    if (score_ms > limit_ms_) return;
    met_limit_ = true;
    if (search_.price() >= best_price_) return;
    best_price_ = search_.price() - 1;  // The running sum drifts, but by far less than a byte.
    best_.score_ms = score_ms;
    search_.save_to(best_.items);
  }

  const Problem& problem_;
  const Preference& preference_;
  const double limit_ms_;
  Budget& budget_;
  Solution best_;
  LocalSearch search_;
  const double shares_per_byte_;
  double best_price_ = kInfinity;
  bool met_limit_ = false;  // In this stage.
  int next_item_ = 0;
};

}  // namespace

std::optional<Solution> refine(Layout start, const Preference& preference, double limit_ms,
                               Budget& budget) {
  return Refiner(std::move(start), preference, limit_ms, budget).run();
}

}  // namespace shardwright::planning
