// The steps of simulated annealing: random changes to a layout, each kept unless it adds too much
// strain. The annealer and the refiner steer them, by what they count as strain.

#pragma once

#include <span>
#include <vector>

#include "shardwright/planner/preference.h"
#include "shardwright/planner/proposer.h"
#include "shardwright/planner/rank_bag.h"

namespace shardwright::planning {

// Strain is in shares of an average rank. Time past the target has a weight of 1.
struct StrainWeights {
  double work = 0;    // All time, which makes the search undo cuts that serve no purpose.
  double memory = 1;  // Bytes past a rank's room.
  double price = 0;   // For each byte of the preference's price.
  double temperature = 0;
};

// Refers to the budget and to the preference, which may be null.
class LocalSearch {
 public:
  // `score_ms` only sets the scale of the strain. `prices` are as in Advice, or empty.
  LocalSearch(Layout layout, double score_ms, std::vector<Load> prices, Budget& budget,
              const Preference* preference = nullptr);
  LocalSearch(const LocalSearch&) = delete;
  LocalSearch& operator=(const LocalSearch&) = delete;
  ~LocalSearch() = default;

  StrainWeights& weights() { return weights_; }
  const Layout& layout() const { return layout_; }
  double shares_per_ms() const { return per_unit_.ms; }
  double price() const { return price_; }

  // A rank is strained past the target, and slow from `slow_ms` on.
  void aim_at(double target_ms, double slow_ms);
  bool fits_memory() const { return overfull_.ranks().empty(); }
  bool has_slow_rank() const { return !slow_.ranks().empty(); }

  // Called now and then, it keeps the search near the edge of what fits.
  void adapt_memory_weight();

  // These return whether the layout changed.
  bool step();
  bool try_assignment(int item, const Assignment& assignment);

  // `saved` equals the layout as of the last call to either, or to the constructor.
  void save_to(std::vector<Assignment>& saved);
  void restore_from(const std::vector<Assignment>& saved);

 private:
  double strain(int rank, Load load) const;
  double total_strain() const;
  double allowance() { return weights_.temperature * rng_.exponential(); }
  double price_of_item(int item, const Assignment& assignment) const;
  double price_change(const Resident& piece, const Transfer& transfer) const;

  void review(int rank);
  void review_all();
  void note_change(int item);
  int pick_source();
  bool try_transfers();
  void commit(std::span<const Transfer> chain, std::span<const int> ranks);
  bool try_new_shape();

  const Problem& problem_;
  Layout layout_;
  std::vector<Load> prices_;
  Budget& budget_;
  const Preference* preference_;
  SearchRng rng_;
  Proposer proposer_{layout_, rng_, budget_};
  Load per_unit_;  // Turns time and bytes into shares of an average rank.

  StrainWeights weights_;
  double target_ms_ = kInfinity;
  double slow_ms_ = kInfinity;
  double price_ = 0;

  RankBag strained_;  // Past the target or overfull.
  RankBag overfull_;
  RankBag slow_;
  std::vector<int> changed_;  // The items in which the layout differs from the saved one.
  std::vector<bool> is_changed_;
  Assignment scratch_;
};

}  // namespace shardwright::planning
