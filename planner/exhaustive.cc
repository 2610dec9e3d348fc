#include "shardwright/planner/exhaustive.h"

#include <algorithm>
#include <numeric>

#include "shardwright/planner/row_filling.h"

namespace shardwright::planning {
namespace {

constexpr int kMostItems = 32;
constexpr int kMostRanks = 16;
// A table with more rows is "tall": only the ranks of its row shards are branched on, and its rows
// are poured into them at the end.
constexpr int64_t kMostRowsListed = 16;
constexpr double kTolerance = 1e-10;

// No option of the search space takes less time or fewer bytes, in all.
Load least_load(const Problem& problem, const SearchSpace& space) {
  Load least{kInfinity, kInfinity};
  const auto consider = [&](Load load) {
    least = {std::min(least.ms, load.ms), std::min(least.bytes, load.bytes)};
  };
  for (const int index : problem.rank_sets[space.rank_set]) {
    const Rank& rank = problem.ranks[index];
    if (space.whole) consider(rank.load(*space.whole));
    if (space.columns) consider(rank.load(space.columns->least_total));
    if (space.rows) {
      const Load shard = rank.load(space.rows->per_shard);
      consider(shard + shard + rank.load(space.rows->all_rows));
    }
  }
  if (space.spread) {
    Load total;
    problem.for_each_shard(*space.spread, [&](int, Load load) { total = total + load; });
    consider(total);
  }
  return least;
}

// Ranks with the same number can trade places in any plan, if their loads are equal.
std::vector<int> interchangeable_ranks(const Problem& problem) {
  std::vector<std::vector<double>> traits;
  traits.reserve(problem.ranks.size());
  for (const Rank& rank : problem.ranks)
    traits.push_back({rank.ms_per_traffic_byte, rank.room_bytes});
  for (size_t s = 0; s < problem.rank_sets.size(); ++s) {
    for (int rank = 0; rank < problem.world_size(); ++rank) {
      traits[rank].push_back(std::ranges::binary_search(problem.rank_sets[s], rank) ? 1 : 0);
    }
  }
  for (const SearchSpace& space : problem.spaces) {
    if (!space.spread) continue;
    problem.for_each_shard(*space.spread, [&](int rank, Load load) {
      traits[rank].insert(traits[rank].end(), {load.ms, load.bytes});
    });
  }
  std::vector<int> kinds;
  kinds.reserve(traits.size());
  for (const auto& own : traits) {
    kinds.push_back(static_cast<int>(std::ranges::find(traits, own) - traits.begin()));
  }
  return kinds;
}

class ExhaustiveSearch {
 public:
  ExhaustiveSearch(const Problem& problem, Solution& best, Budget& budget)
      : problem_(problem),
        best_(best),
        budget_(budget),
        order_(problem.items.size()),
        still_needed_(problem.items.size() + 1),
        rank_kinds_(interchangeable_ranks(problem)),
        tall_items_on_(problem.ranks.size()),
        trial_(problem.items.size()) {
    for (const Rank& rank : problem.ranks) {
      loads_.push_back({.ms = rank.base_ms});
      used_.ms += rank.base_ms;
      room_bytes_ += rank.room_bytes;
    }
    for (int item = 0; item < problem.item_count(); ++item) {
      least_.push_back(least_load(problem, problem.space_of(item)));
    }
    const double ms_per_byte = best.score_ms < kInfinity ? most_total_ms() / room_bytes_ : 0;
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(order_, std::greater(), [&](int item) {
      const Load size = least_[item];
      return best.score_ms < kInfinity ? std::max(size.ms, size.bytes * ms_per_byte) : size.bytes;
    });
    for (size_t depth = order_.size(); depth-- > 0;) {
      still_needed_[depth] = still_needed_[depth + 1] + least_[order_[depth]];
    }
  }

  double run() {
    place_item(0);
    return budget_.exhausted() ? 0 : std::min(best_.score_ms, undecided_ms_);
  }

 private:
  double to_beat_ms() const { return best_.score_ms * (1 - kTolerance); }
  double most_total_ms() const {
    return to_beat_ms() * (problem_.sums_ranks ? 1 : problem_.world_size());
  }

  bool is_hopeless(size_t depth) const {
    const Load least = used_ + still_needed_[depth];
    return budget_.exhausted() || least.ms >= most_total_ms() ||
           least.bytes > room_bytes_ * (1 + kTolerance);
  }

  bool has_room(int rank, Load added) const {
    const Load load = loads_[rank] + added;
    return load.ms < to_beat_ms() && load.bytes <= problem_.ranks[rank].room_bytes;
  }

  bool is_tall(int item) const {
    return trial_[item].cut == Cut::kRows &&
           problem_.space_of(item).table->rows() > kMostRowsListed;
  }

  void place_item(size_t depth) {
    if (is_hopeless(depth)) return;
    if (depth == order_.size()) return finish();
    const int item = order_[depth];
    const SearchSpace& space = problem_.space_of(item);
    const auto try_cut = [&](Cut cut) {
      trial_[item].cut = cut;
      place_pieces(depth, 0, extent(space, cut));
    };
    if (space.whole) try_cut(Cut::kWhole);
    if (space.spread) place_spread(depth);
    if (space.columns) try_cut(Cut::kColumns);
    if (space.rows) try_cut(Cut::kRows);
  }

  void place_spread(size_t depth) {
    const int item = order_[depth];
    const std::vector<Load> saved = loads_;
    const Load saved_used = used_;
    bool fits = true;
    problem_.for_each_shard(*problem_.space_of(item).spread, [&](int rank, Load load) {
      fits = fits && has_room(rank, load);
      loads_[rank] = loads_[rank] + load;
      used_ = used_ + load;
    });
    budget_.spend(20 + 2.0 * problem_.world_size());
    trial_[item].cut = Cut::kSpread;
    if (fits) place_item(depth + 1);
    loads_ = saved;
    used_ = saved_used;
  }

  bool are_twins(int a, int b) const {
    return rank_kinds_[a] == rank_kinds_[b] && loads_[a] == loads_[b] &&
           tall_items_on_[a] == tall_items_on_[b];
  }

  // Chooses the item's next piece, on a rank from position `first` of its rank set on.
  void place_pieces(size_t depth, size_t first, int64_t left) {
    const int item = order_[depth];
    const SearchSpace& space = problem_.space_of(item);
    const Cut cut = trial_[item].cut;
    const std::vector<int>& allowed = problem_.rank_sets[space.rank_set];
    for (size_t at = first; at < allowed.size() && !is_hopeless(depth + 1); ++at) {
      const int rank = allowed[at];
      budget_.spend(2.0 * static_cast<double>(at - first));
      if (std::ranges::any_of(std::span(allowed).subspan(first, at - first),
                              [&](int earlier) { return are_twins(earlier, rank); })) {
        continue;
      }
      const bool may_end = cut == Cut::kWhole || !trial_[item].pieces.empty();
      if (is_tall(item)) {
        tall_items_on_[rank] ^= uint64_t{1} << depth;
        with_piece(item, {rank, 1}, [&] {
          if (may_end) place_after_tall(depth);
          place_pieces(depth, at + 1, left);
        });
        tall_items_on_[rank] ^= uint64_t{1} << depth;
        continue;
      }
      if (may_end) with_piece(item, {rank, left}, [&] { place_item(depth + 1); });
      if (cut == Cut::kWhole || at + 1 == allowed.size()) continue;
      const int64_t step = cut == Cut::kColumns ? space.columns->step : 1;
      const int64_t least = cut == Cut::kColumns ? space.columns->least : 1;
      const auto try_sizes = [&](int64_t remainder) {
        for (int64_t size = remainder; size <= left - least; size += step) {
          if (size < least) continue;
          with_piece(item, {rank, size}, [&] { place_pieces(depth, at + 1, left - size); });
        }
      };
      try_sizes(0);
      if (left % step != 0) try_sizes(left % step);
    }
  }

  template <typename Continue>
  void with_piece(int item, Piece piece, const Continue& carry_on) {
    const Cut cut = trial_[item].cut;
    budget_.spend(cut == Cut::kRows ? 25 : 10);
    const Load added = problem_.ranks[piece.rank].load(
        problem_.piece_cost(problem_.space_of(item), cut, piece.size));
    if (!has_room(piece.rank, added)) return;
    const Load saved = loads_[piece.rank];
    const Load saved_used = used_;
    loads_[piece.rank] = saved + added;
    used_ = used_ + added;
    trial_[item].pieces.push_back(piece);
    carry_on();
    trial_[item].pieces.pop_back();
    loads_[piece.rank] = saved;
    used_ = saved_used;
  }

  // Counts the rows that are still to be poured against the totals.
  void place_after_tall(size_t depth) {
    const int item = order_[depth];
    const SearchSpace& space = problem_.space_of(item);
    const ShardCost one_row = problem_.piece_cost(space, Cut::kRows, 1);
    const auto shards = static_cast<double>(trial_[item].pieces.size());
    Load rest{kInfinity,
              static_cast<double>(space.rows->all_rows.bytes) -
                  shards * static_cast<double>(one_row.bytes - space.rows->per_shard.bytes)};
    for (const Piece& piece : trial_[item].pieces) {
      rest.ms = std::min(rest.ms, problem_.ranks[piece.rank].load(space.rows->all_rows).ms);
    }
    rest.ms *= 1 - shards / static_cast<double>(space.table->rows());
    const Load saved_used = used_;
    used_ = used_ + rest;
    place_item(depth + 1);
    used_ = saved_used;
  }

  double score_ms(const std::vector<Load>& loads) const {
    double score = 0;
    for (const Load& load : loads) score = problem_.combine(score, load.ms);
    return score;
  }

  bool pour(int item, std::vector<Load>& loads) {
    std::vector<Piece>& pieces = trial_[item].pieces;
    budget_.spend(300.0 * static_cast<double>(pieces.size()));
    return fill_rows(problem_, problem_.space_of(item), pieces, loads);
  }

  // Pouring each tall table as if it were the only one gives a bound; pouring them in turn, a plan.
  void finish() {
    budget_.spend(2.0 * problem_.item_count());
    double bound_ms = used_.ms / (problem_.sums_ranks ? 1 : problem_.world_size());
    std::vector<Load> loads;
    for (const int item : order_) {
      if (!is_tall(item)) continue;
      loads = loads_;
      if (!pour(item, loads)) return;
      bound_ms = std::max(bound_ms, score_ms(loads));
      if (bound_ms >= to_beat_ms()) return;
    }
    loads = loads_;
    const bool fits =
        std::ranges::all_of(order_, [&](int item) { return !is_tall(item) || pour(item, loads); });
    if (fits && score_ms(loads) < to_beat_ms()) best_ = {trial_, score_ms(loads)};
    undecided_ms_ = std::min(undecided_ms_, std::max(bound_ms, score_ms(loads_)));
  }

  const Problem& problem_;
  Solution& best_;
  Budget& budget_;
  std::vector<Load> least_;         // By item.
  std::vector<int> order_;          // Largest first.
  std::vector<Load> still_needed_;  // By depth.
  std::vector<int> rank_kinds_;
  double room_bytes_ = 0;

  std::vector<Load> loads_;
  Load used_;                            // Over all ranks.
  std::vector<uint64_t> tall_items_on_;  // By rank: one bit for each depth.
  std::vector<Assignment> trial_;
  double undecided_ms_ = kInfinity;  // The least bound of any branch that reached its end.
};

}  // namespace

bool is_small(const Problem& problem) {
  return problem.item_count() <= kMostItems && problem.world_size() <= kMostRanks;
}

double search_exhaustively(const Problem& problem, Solution& best, Budget& budget) {
  return ExhaustiveSearch(problem, best, budget).run();
}

}  // namespace shardwright::planning
