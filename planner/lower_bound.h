// Proofs that no plan scores below some time, or that none fits at all. Each is a set of prices for
// the relaxation. Any prices give a true bound, so running out of budget only weakens it.

#pragma once

#include <optional>
#include <vector>

#include "shardwright/planner/budget.h"
#include "shardwright/planner/relaxation.h"

namespace shardwright::planning {

// Refers to the problem. Not for concurrent use.
class LowerBound {
 public:
  explicit LowerBound(const Problem& problem);

  double ms() const { return bound_ms_; }
  int link_count() const { return by_link_.classes().count(); }

  // The quick proofs, by pooled memory and pooled time. After this, ms() is kInfinity if no plan
  // can fit.
  void establish(Budget& budget);

  // The slower proofs, by finer classes of ranks and by slots, towards the score of a known plan.
  // With kInfinity for that, they try to show that none fits.
  void tighten(double score_ms, Budget& budget);

  // Spreads take the same time of every rank, which leaves less for each other shard. This splits
  // the plans by that time, and bounds each part by itself.
  void branch_on_spreads(double score_ms, Budget& budget);

  // The prices behind the bound, as in Advice.
  std::vector<Load> rank_prices() const;

  // What each search space buys within a target, at the prices behind the bound with memory made
  // dearer by a factor.
  Advice advise(double target_ms, double memory_price_scale, Budget& budget) const;

 private:
  // Some of the plans, and a bound on their scores. By default they are all plans.
  struct Branch {
    double bound_ms = 0;
    SpreadRange spreads;
  };

  // A bound on the plans that score at most the market's target. Leaves the best prices there.
  static double bound_within(const Relaxation& relaxation, Market& market, Budget& budget);
  static bool memory_refutes(const Relaxation& relaxation, SlotRule slots, Budget& budget);
  // Returns the raised `branch.bound_ms`.
  double bisect(const Relaxation& relaxation, SlotRule slots, const Branch& branch,
                double ceiling_ms, Budget& budget);
  std::vector<SlotRule> slot_rules(bool for_time) const;
  std::vector<SlotRule> threshold_rules() const;

  const Problem& problem_;
  Relaxation by_link_;
  std::vector<double> guide_prices_;
  double bound_ms_ = 0;
};

}  // namespace shardwright::planning
