#include "shardwright/planner/proposer.h"

#include <algorithm>

#include "shardwright/planner/fitting.h"

namespace shardwright::planning {

int Proposer::destination(int item, std::optional<int> favourite) {
  const int rank_set = problem_.space_of(item).rank_set;
  const std::vector<int>& allowed = problem_.rank_sets[rank_set];
  if (favourite && rng_.chance(0.7) &&
      (rank_set == 0 || std::ranges::binary_search(allowed, *favourite))) {
    return *favourite;
  }
  const std::vector<Piece>& pieces = layout_.assignments()[item].pieces;
  if (pieces.size() > 1 && rng_.chance(0.5)) return rng_.pick(pieces).rank;
  const int first = rng_.pick(allowed);
  const int second = rng_.pick(allowed);
  return layout_.load(first).ms <= layout_.load(second).ms || rng_.chance(0.3) ? first : second;
}

Cut Proposer::any_cut(const SearchSpace& space) {
  if (space.columns && (!space.rows || rng_.chance(0.5))) return Cut::kColumns;
  return space.rows ? Cut::kRows : Cut::kWhole;
}

Transfer Proposer::transfer(const Resident& piece, LoadedRank from, LoadedRank to,
                            double target_ms) {
  // The share of the piece by which a rank is over its time or memory; negative if it has room.
  const auto excess = [&](LoadedRank at) {
    const double by_bytes = (at.load.bytes - problem_.ranks[at.rank].room_bytes) / piece.load.bytes;
    if (piece.load.ms <= 0) return by_bytes;
    return std::max(by_bytes, (at.load.ms - target_ms) / piece.load.ms);
  };
  TransferRequest request{from.rank, to.rank, layout_.assignments()[piece.item].cut};
  const bool is_whole = request.cut == Cut::kWhole;
  if (rng_.chance(is_whole ? 0.3 : 0.6)) {
    if (is_whole) request.cut = any_cut(problem_.space_of(piece.item));
    const double way = rng_.unit();
    request.share = way < 0.35  ? excess(from)
                    : way < 0.7 ? -excess(to)
                    : way < 0.8 ? 0.5
                                : rng_.unit();
  }
  budget_.spend(request.cut == Cut::kRows ? 2 * kTransferCost : kTransferCost);
  return price_transfer(layout_, piece, request);
}

std::optional<Assignment> Proposer::shape(int item, Cut old_cut, double limit_ms) {
  const SearchSpace& space = problem_.space_of(item);
  if (old_cut != Cut::kSpread && layout_.may_spread(item) && rng_.chance(0.5)) {
    return Assignment{Cut::kSpread};
  }
  if (!space.whole) return std::nullopt;
  if (const Cut cut = any_cut(space); cut != Cut::kWhole) {
    if (auto fitted = cut_to_fit(layout_, item, cut, {limit_ms}, budget_)) return fitted;
  }
  return Assignment{Cut::kWhole, {{destination(item), 1}}};
}

}  // namespace shardwright::planning
