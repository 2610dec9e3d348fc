#include "shardwright/planner/row_filling.h"

#include <algorithm>
#include <numeric>

namespace shardwright::planning {

bool fill_rows(const Problem& problem, const SearchSpace& space, std::span<Piece> pieces,
               std::span<Load> loads) {
  struct Vessel {
    Load others;  // The rank's load without this table.
    double first_row_ms;
    double row_ms;
    int64_t most_rows;

    int64_t rows_within(double level_ms) const {
      const double rows =
          row_ms > 0 ? 1 + std::max(level_ms - first_row_ms, 0.0) / row_ms : kInfinity;
      return rows < static_cast<double>(most_rows) ? static_cast<int64_t>(rows) : most_rows;
    }
  };
  const int64_t rows = space.table->rows();
  const ShardCost one_row = problem.piece_cost(space, Cut::kRows, 1);
  std::vector<Vessel> vessels;
  double low_ms = 0;
  double high_ms = 0;
  for (const Piece& piece : pieces) {
    const Rank& rank = problem.ranks[piece.rank];
    const Load others = loads[piece.rank] - rank.load(one_row);
    const double all_ms = rank.load(space.rows->all_rows).ms;
    vessels.push_back({others, loads[piece.rank].ms, all_ms / static_cast<double>(rows),
                       problem.most_rows(space, rank.room_bytes - others.bytes)});
    if (vessels.back().most_rows == 0) return false;
    high_ms = std::max(high_ms, 2 * (loads[piece.rank].ms + all_ms));
  }
  const auto rows_within = [&](double level_ms) {
    int64_t total = 0;
    for (const Vessel& vessel : vessels)
      total = saturating_add(total, vessel.rows_within(level_ms));
    return total;
  };
  if (rows_within(high_ms) < rows) return false;
  constexpr int kHalvings = 48;
  for (int i = 0; i < kHalvings; ++i) {
    const double level_ms = std::midpoint(low_ms, high_ms);
    (rows_within(level_ms) >= rows ? high_ms : low_ms) = level_ms;
  }

  int64_t left = rows;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const auto later_pieces = static_cast<int64_t>(pieces.size() - 1 - i);
    Piece& piece = pieces[i];
    piece.size = std::min(vessels[i].rows_within(high_ms), left - later_pieces);
    left -= piece.size;
    loads[piece.rank] = vessels[i].others + problem.ranks[piece.rank].load(
                                                problem.piece_cost(space, Cut::kRows, piece.size));
  }
  return true;
}

}  // namespace shardwright::planning
