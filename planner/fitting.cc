#include "shardwright/planner/fitting.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace shardwright::planning {
namespace {

bool within(Load load, Load room) { return load.ms <= room.ms && load.bytes <= room.bytes; }

// The most of the `left` columns that fit, leaving none or enough for another shard.
int64_t widest(const Problem& problem, const SearchSpace& space, const Rank& rank, Load room,
               int64_t left) {
  const auto fits = [&](int64_t width) {
    return within(rank.load(problem.piece_cost(space, Cut::kColumns, width)), room);
  };
  if (fits(left)) return left;
  const ColumnCuts& cuts = *space.columns;
  for (int64_t width = (left - cuts.least) / cuts.step * cuts.step; width >= cuts.least;
       width -= cuts.step) {
    if (fits(width)) return width;
  }
  return 0;
}

int64_t tallest(const Problem& problem, const SearchSpace& space, const Rank& rank, Load room,
                int64_t left) {
  if (within(rank.load(problem.piece_cost(space, Cut::kRows, left)), room)) return left;
  const double spare_ms = room.ms - rank.load(space.rows->per_shard).ms;
  if (spare_ms <= 0) return 0;
  const int64_t by_memory = std::min(problem.most_rows(space, room.bytes), left);
  const double by_time =
      spare_ms / rank.load(space.rows->all_rows).ms * static_cast<double>(space.table->rows());
  return by_time < static_cast<double>(by_memory) ? static_cast<int64_t>(by_time) : by_memory;
}

}  // namespace

std::optional<Assignment> cut_to_fit(const Layout& layout, int item, Cut cut, FillLine line,
                                     Budget& budget) {
  const Problem& problem = layout.problem();
  const SearchSpace& space = problem.space_of(item);
  if (cut == Cut::kColumns ? !space.columns : !space.rows) return std::nullopt;
  const auto room_on = [&](int rank) {
    return Load{line.limit_ms, problem.ranks[rank].room_bytes - line.free_bytes} -
           layout.load(rank);
  };

  std::vector<std::pair<double, int>> roomiest;  // The share of the table that fits, and -rank.
  roomiest.reserve(problem.rank_sets[space.rank_set].size());
  for (const int rank : problem.rank_sets[space.rank_set]) {
    const Load room = room_on(rank);
    if (room.ms <= 0 || room.bytes <= 0) continue;
    if (line.only_link && problem.ranks[rank].ms_per_traffic_byte != *line.only_link) continue;
    const Load whole = problem.ranks[rank].load(*space.whole);
    roomiest.emplace_back(std::min(room.ms / whole.ms, room.bytes / whole.bytes), -rank);
  }
  std::ranges::make_heap(roomiest);
  budget.spend(50 + 5.0 * static_cast<double>(problem.rank_sets[space.rank_set].size()));

  Assignment assignment{cut};
  for (int64_t left = extent(space, cut); left > 0; roomiest.pop_back()) {
    if (roomiest.empty()) return std::nullopt;
    std::ranges::pop_heap(roomiest);
    const int rank = -roomiest.back().second;
    const int64_t size = (cut == Cut::kColumns ? widest : tallest)(
        problem, space, problem.ranks[rank], room_on(rank), left);
    budget.spend(cut == Cut::kColumns ? 100 : 400);
    if (size == 0) return std::nullopt;
    assignment.pieces.push_back({rank, size});
    left -= size;
  }
  return assignment;
}

bool spread_fits(const Layout& layout, int item, double limit_ms, Budget& budget) {
  const Problem& problem = layout.problem();
  budget.spend(problem.world_size());
  bool fits = true;
  problem.for_each_shard(*problem.space_of(item).spread, [&](int rank, Load load) {
    fits = fits && within(layout.load(rank) + load, {limit_ms, problem.ranks[rank].room_bytes});
  });
  return fits;
}

Load total_load(const Problem& problem, int item, const Assignment& assignment) {
  const SearchSpace& space = problem.space_of(item);
  Load total;
  if (assignment.cut == Cut::kSpread) {
    problem.for_each_shard(*space.spread, [&](int, Load load) { total = total + load; });
  }
  for (const auto [rank, size] : assignment.pieces) {
    total = total + problem.ranks[rank].load(problem.piece_cost(space, assignment.cut, size));
  }
  return total;
}

}  // namespace shardwright::planning
