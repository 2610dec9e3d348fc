#include "shardwright/planner/phase_balance.h"

#include <algorithm>
#include <array>
#include <optional>

#include "shardwright/planner/layout.h"
#include "shardwright/planner/search_rng.h"

namespace shardwright::planning {
namespace {

using Phases = std::array<double, 3>;

std::vector<ShardCost> sum_by_rank(const Problem& problem, const Solution& solution) {
  std::vector<ShardCost> sums = problem.pinned_costs;
  for (int item = 0; item < problem.item_count(); ++item) {
    const SearchSpace& space = problem.space_of(item);
    const Assignment& assignment = solution.items[item];
    for (const auto [rank, size] : assignment.pieces)
      sums[rank] += problem.piece_cost(space, assignment.cut, size);
    if (assignment.cut != Cut::kSpread) continue;
    for (const Spread::Run& run : space.spread->runs) {
      for (int i = run.begin; i < run.end; ++i)
        sums[problem.rank_sets[space.spread->rank_set][i]] += run.cost;
    }
  }
  return sums;
}

class PhaseBalancer {
 public:
  PhaseBalancer(const Problem& problem, const Solution& solution, double limit_ms)
      : problem_(problem), layout_(problem, solution), limit_ms_(limit_ms) {
    const std::vector<ShardCost> sums = sum_by_rank(problem, solution);
    for (int rank = 0; rank < problem.world_size(); ++rank) {
      phases_.push_back(phases_of(sums[rank], rank));
      for (size_t p = 0; p < means_.size(); ++p)
        means_[p] += phases_[rank][p] / problem.world_size();
    }
  }

  Solution run(Budget& budget) && {
    constexpr double kStepCost = 60;
    const double work = budget.left();
    // Early on, a step may add a little unevenness, to get past swaps of one shard for another.
    const double heat = 2e-3 * (means_[0] + means_[1] + means_[2]);
    for (; !budget.exhausted(); budget.spend(kStepCost))
      try_swap(heat * std::max(budget.left() / work - 0.5, 0.0) * rng_.unit());
    return layout_.solution();
  }

 private:
  Phases phases_of(const ShardCost& cost, int rank) const {
    const double ms_per_byte = problem_.ranks[rank].ms_per_traffic_byte;
    return {cost.request_bytes * ms_per_byte, cost.compute_ms,
            (cost.traffic_bytes - cost.request_bytes) * ms_per_byte};
  }

  // Its sum over the ranks is least when each phase is the same on all of them.
  double unevenness(const Phases& phases) const {
    double sum = 0;
    for (size_t p = 0; p < phases.size(); ++p)
      sum += means_[p] > 0 ? phases[p] * phases[p] / means_[p] : 0;
    return sum;
  }

  // One of the rank's pieces that may go to `to`, or none.
  std::optional<Resident> pick(int rank, int to) {
    const std::vector<Resident>& residents = layout_.residents(rank);
    if (residents.empty() || rng_.chance(0.2)) return std::nullopt;
    const Resident& piece = rng_.pick(residents);
    const std::vector<int>& allowed = problem_.rank_sets[problem_.space_of(piece.item).rank_set];
    if (layout_.find(piece.item, to) != nullptr || !std::ranges::binary_search(allowed, to))
      return std::nullopt;
    return piece;
  }

  void try_swap(double most_added) {
    const std::array ranks = {static_cast<int>(rng_.below(phases_.size())),
                              static_cast<int>(rng_.below(phases_.size()))};
    if (ranks[0] == ranks[1]) return;
    const std::array pieces = {pick(ranks[0], ranks[1]), pick(ranks[1], ranks[0])};
    std::array phases = {phases_[ranks[0]], phases_[ranks[1]]};
    std::array loads = {layout_.load(ranks[0]), layout_.load(ranks[1])};
    const double before = unevenness(phases[0]) + unevenness(phases[1]);
    for (const size_t from : {0, 1}) {
      if (!pieces[from]) continue;
      const size_t to = 1 - from;
      const auto [item, size, load] = *pieces[from];
      const ShardCost cost =
          problem_.piece_cost(problem_.space_of(item), layout_.assignments()[item].cut, size);
      loads[from] = loads[from] - load;
      loads[to] = loads[to] + problem_.ranks[ranks[to]].load(cost);
      for (size_t p = 0; p < means_.size(); ++p) {
        phases[from][p] -= phases_of(cost, ranks[from])[p];
        phases[to][p] += phases_of(cost, ranks[to])[p];
      }
    }
    const auto fits = [&](size_t side) {
      return loads[side].ms <= limit_ms_ &&
             loads[side].bytes <= problem_.ranks[ranks[side]].room_bytes;
    };
    if (!fits(0) || !fits(1) ||
        unevenness(phases[0]) + unevenness(phases[1]) >= before + most_added)
      return;
    for (const size_t from : {0, 1}) {
      phases_[ranks[from]] = phases[from];
      if (!pieces[from]) continue;
      Assignment moved = layout_.assignments()[pieces[from]->item];
      std::ranges::find(moved.pieces, ranks[from], &Piece::rank)->rank = ranks[1 - from];
      layout_.assign(pieces[from]->item, moved);
    }
  }

  const Problem& problem_;
  Layout layout_;
  const double limit_ms_;
  std::vector<Phases> phases_;  // By rank.
  Phases means_ = {};
  SearchRng rng_;
};

}  // namespace

double predict_ms(const Problem& problem, const Solution& solution) {
  return problem.costs->predicted_ms(sum_by_rank(problem, solution));
}

Solution balance_phases(const Problem& problem, const Solution& solution, double limit_ms,
                        Budget& budget) {
  if (problem.sums_ranks || problem.world_size() == 1) return solution;
  Solution balanced = PhaseBalancer(problem, solution, limit_ms).run(budget);
  return predict_ms(problem, balanced) < predict_ms(problem, solution) * (1 - 1e-9) ? balanced
                                                                                    : solution;
}

}  // namespace shardwright::planning
