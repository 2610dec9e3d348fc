#include "shardwright/planner/simplify.h"

#include "shardwright/planner/fitting.h"

namespace shardwright::planning {

Solution simplify(const Problem& problem, const Solution& solution) {
  Layout layout(problem, solution);
  const double limit_ms = problem.sums_ranks ? kInfinity : layout.score_ms();
  for (int item = 0; item < problem.item_count(); ++item) {
    const SearchSpace& space = problem.space_of(item);
    Assignment simplest = solution.items[item];
    if (simplest.cut == Cut::kWhole || !space.whole) continue;
    const double old_ms = total_load(problem, item, simplest).ms;
    layout.assign(item, {});
    double least_ms = limit_ms;
    for (const int rank : problem.rank_sets[space.rank_set]) {
      const Load added = problem.ranks[rank].load(*space.whole);
      const Load load = layout.load(rank) + added;
      if (added.ms > old_ms || load.ms > least_ms || load.bytes > problem.ranks[rank].room_bytes)
        continue;
      least_ms = load.ms;
      simplest = {Cut::kWhole, {{rank, 1}}};
    }
    layout.assign(item, simplest);
  }
  return {layout.assignments(), layout.score_ms()};
}

}  // namespace shardwright::planning
