#include "shardwright/planner/simplify.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "shardwright/planner/fitting.h"

namespace shardwright::planning {
namespace {

// Puts the item on the least loaded rank that stays within `limit_ms`, and on which it takes at
// most `most_ms`. If there is none, the item stays as it is.
void make_whole(Layout& layout, int item, double limit_ms, double most_ms) {
  const Problem& problem = layout.problem();
  const SearchSpace& space = problem.space_of(item);
  Assignment simplest = layout.assignments()[item];
  layout.assign(item, {});
  for (const int rank : problem.rank_sets[space.rank_set]) {
    const Load added = problem.ranks[rank].load(*space.whole);
    const Load load = layout.load(rank) + added;
    if (added.ms > most_ms || load.ms > limit_ms || load.bytes > problem.ranks[rank].room_bytes)
      continue;
    limit_ms = load.ms;
    simplest = {Cut::kWhole, {{rank, 1}}};
  }
  layout.assign(item, simplest);
}

bool can_simplify(const Problem& problem, const Solution& solution, int item) {
  return solution.items[item].cut != Cut::kWhole && problem.space_of(item).whole;
}

}  // namespace

Solution simplify(const Problem& problem, const Solution& solution) {
  Layout layout(problem, solution);
  const double limit_ms = problem.sums_ranks ? kInfinity : layout.score_ms();
  for (int item = 0; item < problem.item_count(); ++item) {
    if (can_simplify(problem, solution, item))
      make_whole(layout, item, limit_ms, total_load(problem, item, solution.items[item]).ms);
  }
  return layout.solution();
}

Solution simplify_within(const Problem& problem, const Solution& solution, double limit_ms) {
  std::vector<std::pair<double, int>> savings;
  for (int item = 0; item < problem.item_count(); ++item) {
    if (!can_simplify(problem, solution, item)) continue;
    const double saved_bytes = total_load(problem, item, solution.items[item]).bytes -
                               static_cast<double>(problem.space_of(item).whole->bytes);
    savings.emplace_back(-saved_bytes, item);
  }
  std::ranges::sort(savings);
  Layout layout(problem, solution);
  for (const auto& [saving, item] : savings) {
    if (problem.sums_ranks) {
      const double own_ms = total_load(problem, item, solution.items[item]).ms;
      make_whole(layout, item, kInfinity, limit_ms - layout.score_ms() + own_ms);
    } else {
      make_whole(layout, item, limit_ms, kInfinity);
    }
  }
  return layout.solution();
}

}  // namespace shardwright::planning
