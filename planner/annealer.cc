#include "shardwright/planner/annealer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <utility>

#include "shardwright/planner/proposer.h"
#include "shardwright/planner/rank_bag.h"
#include "shardwright/planner/search_rng.h"
#include "shardwright/planner/transfer.h"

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
  Annealer(Layout layout, Solution best, Aim aim, Budget& budget)
      : problem_(layout.problem()),
        layout_(std::move(layout)),
        best_(std::move(best)),
        aim_(aim),
        budget_(budget),
        strained_(problem_.world_size()),
        overfull_(problem_.world_size()),
        slow_(problem_.world_size()),
        is_changed_(problem_.items.size()) {
    Load spare;
    for (const Rank& rank : problem_.ranks) spare = spare + Load{-rank.base_ms, rank.room_bytes};
    const double ranks = problem_.world_size();
    const double score_ms = has_plan() ? best_.score_ms : aim.bound_ms;
    spare.ms += problem_.sums_ranks ? score_ms : score_ms * ranks;
    per_unit_ = {spare.ms > 0 ? ranks / spare.ms : 0, ranks / std::max(spare.bytes, 1.0)};
    best_.items = layout_.assignments();
  }

  Solution run() && {
    const double round_work = budget_.left() / aim_.most_rounds;
    int idle_rounds = 0;
    for (int round = 0; !done() && idle_rounds < patience(); ++round) {
      const double before_ms = best_.score_ms;
      const double gap_ms = before_ms - aim_.bound_ms;
      if (has_plan()) restore_best();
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
  double gap() const { return has_plan() ? (best_.score_ms - aim_.bound_ms) * per_unit_.ms : 0.05; }

  // How many rounds in a row may bring little: more, the more there could be to gain.
  int patience() const { return gap() < 0.02 ? 2 : gap() < 0.05 ? 6 : aim_.most_rounds; }

  void run_round(Mood mood, double work) {
    ambition_ = mood.ambition;
    temperature_ = mood.heat * std::min(gap(), 0.1);
    retarget();
    for (int stage = 0; stage < kStagesPerRound; ++stage) {
      const double end = budget_.spent() + work / kStagesPerRound;
      while (budget_.spent() < end && !done()) {
        rng_.chance(1.0 / (4 + problem_.world_size())) ? try_new_shape() : try_transfers();
      }
      temperature_ *= kCoolingPerStage;
      // Memory weighs just enough to keep the search near the edge of what fits.
      const double step = overfull_.ranks().empty() ? 0.7 : 1.4;
      memory_weight_ = std::clamp(memory_weight_ * step, 0.5, 1e4);
    }
  }

  // What the search lowers, in shares of an average rank. Counting all work, not only the excess,
  // makes it undo cuts that serve no purpose.
  double strain(int rank, Load load) const {
    const double late = std::max(load.ms - target_ms_, 0.0) * per_unit_.ms;
    const double over =
        std::max(load.bytes - problem_.ranks[rank].room_bytes, 0.0) * per_unit_.bytes;
    return work_weight_ * load.ms * per_unit_.ms + late * (1 + 30 * late) +
           (over > 0 ? memory_weight_ * (over + 0.01) : 0);
  }

  double allowance() { return temperature_ * rng_.exponential(); }

  void retarget() {
    const bool chases_time = has_plan() && !problem_.sums_ranks;
    target_ms_ = chases_time ? std::lerp(best_.score_ms, aim_.bound_ms, ambition_) : kInfinity;
    work_weight_ = !has_plan() ? 0.001 : problem_.sums_ranks ? 1 : 0.5;
    for (int rank = 0; rank < problem_.world_size(); ++rank) review(rank);
    budget_.spend(3.0 * problem_.world_size());
  }

  void review(int rank) {
    const Load load = layout_.load(rank);
    const bool overfull = load.bytes > problem_.ranks[rank].room_bytes;
    overfull_.set(rank, overfull);
    slow_.set(rank, load.ms >= to_beat_ms());
    strained_.set(rank, overfull || load.ms > target_ms_);
  }

  double to_beat_ms() const { return best_.score_ms * (1 - 1e-7); }

  void note_change(int item) {
    if (!is_changed_[item]) changed_.push_back(item);
    is_changed_[item] = true;
  }

  void forget_changes() {
    for (const int item : changed_) is_changed_[item] = false;
    changed_.clear();
  }

  void keep_if_best() {
    if (!overfull_.ranks().empty() || !slow_.ranks().empty()) return;
    const double score_ms = layout_.score_ms();
    budget_.spend(problem_.world_size());
    if (score_ms >= to_beat_ms()) return;
    best_.score_ms = score_ms;
    for (const int item : changed_) best_.items[item] = layout_.assignments()[item];
    forget_changes();
    retarget();
  }

  void restore_best() {
    for (const int item : changed_) layout_.assign(item, best_.items[item]);
    forget_changes();
  }

  int pick_source() {
    if (!strained_.ranks().empty() && rng_.chance(0.5)) return rng_.pick(strained_.ranks());
    return static_cast<int>(rng_.below(problem_.ranks.size()));
  }

  // A transfer, and perhaps more that each carry on from where the last one arrived.
  void try_transfers() {
    constexpr size_t kLongestChain = 3;
    std::array<Transfer, kLongestChain> chain;
    std::array<int, kLongestChain + 1> ranks{pick_source()};
    std::array<Load, kLongestChain + 1> loads{layout_.load(ranks[0])};
    const double most_added = allowance();
    budget_.spend(10);
    size_t touched = 1;
    size_t from = 0;
    double before = strain(ranks[0], loads[0]);
    for (size_t length = 0; length < kLongestChain; ++length) {
      const std::vector<Resident>& residents = layout_.residents(ranks[from]);
      if (residents.empty()) return;
      const Resident& piece = rng_.pick(residents);
      if (std::ranges::count(chain.begin(), chain.begin() + length, piece.item, &Transfer::item) >
          0)
        return;
      const int rank =
          proposer_.destination(piece.item, from != 0 ? std::optional(ranks[0]) : std::nullopt);
      if (rank == ranks[from]) return;
      const size_t to = std::find(ranks.begin(), ranks.begin() + touched, rank) - ranks.begin();
      if (to == touched) {
        ranks[touched] = rank;
        loads[touched++] = layout_.load(rank);
        before += strain(rank, loads[to]);
      }
      chain[length] =
          proposer_.transfer(piece, {ranks[from], loads[from]}, {rank, loads[to]}, target_ms_);
      loads[from] = loads[from] + chain[length].source_change;
      loads[to] = loads[to] + chain[length].destination_change;

      double after = 0;
      for (size_t i = 0; i < touched; ++i) after += strain(ranks[i], loads[i]);
      if (after - before <= most_added) {
        return commit(std::span(chain).first(length + 1), std::span(ranks).first(touched));
      }
      if (strain(ranks[to], loads[to]) >= strain(ranks[from], loads[from]) || length == 0)
        from = to;
    }
  }

  void commit(std::span<const Transfer> chain, std::span<const int> ranks) {
    for (const Transfer& transfer : chain) {
      apply_transfer(transfer, layout_, scratch_);
      note_change(transfer.item);
      budget_.spend(kTransferCost / 2 * static_cast<double>(scratch_.pieces.size()));
    }
    for (const int rank : ranks) review(rank);
    keep_if_best();
  }

  double total_strain() const {
    double total = 0;
    for (int rank = 0; rank < problem_.world_size(); ++rank)
      total += strain(rank, layout_.load(rank));
    return total;
  }

  // Takes an item out and puts it back anew. This is how spreads come and go.
  void try_new_shape() {
    const std::vector<Resident>& residents = layout_.residents(pick_source());
    const int item = residents.empty() || rng_.chance(0.5)
                         ? static_cast<int>(rng_.below(problem_.items.size()))
                         : rng_.pick(residents).item;
    budget_.spend(3 * kTransferCost + 8.0 * problem_.world_size());
    const double before = total_strain();
    scratch_ = layout_.assignments()[item];
    layout_.assign(item, {});
    const std::optional<Assignment> shape = proposer_.shape(
        item, scratch_.cut, rng_.chance(0.5) || problem_.sums_ranks ? target_ms_ : best_.score_ms);
    if (shape) layout_.assign(item, *shape);
    if (!shape || total_strain() - before > allowance()) return layout_.assign(item, scratch_);
    note_change(item);
    for (int rank = 0; rank < problem_.world_size(); ++rank) review(rank);
    keep_if_best();
  }

  const Problem& problem_;
  Layout layout_;
  Solution best_;
  Aim aim_;
  Budget& budget_;
  SearchRng rng_;
  Proposer proposer_{layout_, rng_, budget_};
  Load per_unit_;  // Turns time and bytes into shares of an average rank.

  double ambition_ = 0;  // Where the target lies, from the best score (0) to the bound (1).
  double target_ms_ = kInfinity;
  double temperature_ = 0;
  double work_weight_ = 0;
  double memory_weight_ = 1;

  RankBag strained_;  // Past the target or overfull.
  RankBag overfull_;
  RankBag slow_;              // No faster than the best score.
  std::vector<int> changed_;  // The items in which the layout differs from the best.
  std::vector<bool> is_changed_;
  Assignment scratch_;
};

}  // namespace

std::optional<Solution> repair_memory(Layout layout, Budget& budget) {
  const Aim aim{layout.score_ms(), kInfinity};
  Solution found = Annealer(std::move(layout), {}, aim, budget).run();
  if (found.score_ms == kInfinity) return std::nullopt;
  return found;
}

Solution anneal(const Problem& problem, Solution start, Aim aim, Budget& budget) {
  Layout layout(problem, start);
  return Annealer(std::move(layout), std::move(start), aim, budget).run();
}

}  // namespace shardwright::planning
