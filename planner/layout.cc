#include "shardwright/planner/layout.h"

#include <algorithm>

namespace shardwright::planning {
namespace {

size_t piece_on(const Assignment& assignment, int rank) {
  return std::ranges::find(assignment.pieces, rank, &Piece::rank) - assignment.pieces.begin();
}

}  // namespace

Layout::Layout(const Problem& problem)
    : problem_(&problem),
      residents_(problem.ranks.size()),
      assignments_(problem.items.size()),
      seats_(problem.items.size()) {
  for (const Rank& rank : problem.ranks) loads_.push_back({.ms = rank.base_ms});
}

Layout::Layout(const Problem& problem, const Solution& solution) : Layout(problem) {
  for (int item = 0; item < problem.item_count(); ++item) assign(item, solution.items[item]);
}

const Resident* Layout::find(int item, int rank) const {
  const size_t piece = piece_on(assignments_[item], rank);
  return piece < seats_[item].size() ? &residents_[rank][seats_[item][piece]] : nullptr;
}

bool Layout::may_spread(int item) const {
  const SearchSpace& space = problem_->space_of(item);
  if (!space.spread || !space.whole) return space.spread.has_value();
  return !space.spread->only_rank_0_serves && spread_shards_ < kMostSpreadShards;
}

bool Layout::has_met_spread_limit() const {
  for (int item = 0; spread_shards_ >= kMostSpreadShards && item < problem_->item_count(); ++item) {
    if (problem_->space_of(item).spread && assignments_[item].cut != Cut::kSpread) return true;
  }
  return false;
}

bool Layout::fits_memory() const {
  return std::ranges::equal(loads_, problem_->ranks, std::less_equal(), &Load::bytes,
                            &Rank::room_bytes);
}

double Layout::score_ms() const {
  double score_ms = 0;
  for (const Load& load : loads_) score_ms = problem_->combine(score_ms, load.ms);
  return score_ms;
}

void Layout::remove(int item) {
  const Assignment& old = assignments_[item];
  if (old.cut == Cut::kSpread) {
    spread_shards_ -= problem_->shard_count(*problem_->space_of(item).spread);
    problem_->for_each_shard(*problem_->space_of(item).spread,
                             [&](int rank, Load load) { loads_[rank] = loads_[rank] - load; });
  }
  for (size_t p = 0; p < old.pieces.size(); ++p) {
    const int rank = old.pieces[p].rank;
    const int seat = seats_[item][p];
    std::vector<Resident>& residents = residents_[rank];
    loads_[rank] = loads_[rank] - residents[seat].load;
    const int moved = residents.back().item;
    seats_[moved][piece_on(assignments_[moved], rank)] = seat;
    residents[seat] = residents.back();
    residents.pop_back();
  }
  seats_[item].clear();
}

void Layout::assign(int item, const Assignment& assignment) {
  remove(item);
  const SearchSpace& space = problem_->space_of(item);
  Assignment& own = assignments_[item] = assignment;
  if (own.pieces.size() == 1) {
    own.cut = Cut::kWhole;
    own.pieces[0].size = 1;
  }
  if (own.cut == Cut::kSpread) {
    spread_shards_ += problem_->shard_count(*space.spread);
    problem_->for_each_shard(*space.spread,
                             [&](int rank, Load load) { loads_[rank] = loads_[rank] + load; });
  }
  for (const auto [rank, size] : own.pieces) {
    const Load load = problem_->ranks[rank].load(problem_->piece_cost(space, own.cut, size));
    loads_[rank] = loads_[rank] + load;
    seats_[item].push_back(static_cast<int>(residents_[rank].size()));
    residents_[rank].push_back({item, size, load});
  }
}

}  // namespace shardwright::planning
