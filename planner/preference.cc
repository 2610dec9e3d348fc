#include "shardwright/planner/preference.h"

namespace shardwright::planning {

double price_of(const Preference& preference, const Problem& problem, int item,
                const Assignment& assignment) {
  const SearchSpace& space = problem.space_of(item);
  double price = 0;
  if (assignment.cut == Cut::kSpread) {
    problem.for_each_shard(*space.spread, [&](int rank, Load load) {
      price += preference.price(item, Cut::kSpread, {rank, 1}, load.bytes);
    });
  }
  for (const Piece& piece : assignment.pieces) {
    const ShardCost cost = problem.piece_cost(space, assignment.cut, piece.size);
    price += preference.price(item, assignment.cut, piece, static_cast<double>(cost.bytes));
  }
  return price;
}

double price_of(const Preference& preference, const Problem& problem, const Solution& solution) {
  double price = 0;
  for (int item = 0; item < problem.item_count(); ++item)
    price += price_of(preference, problem, item, solution.items[item]);
  return price;
}

double mean_item_bytes(const Problem& problem) {
  double bytes = 1;
  for (const Item& item : problem.items) {
    const SearchSpace& space = problem.spaces[item.space];
    bytes += static_cast<double>((space.whole ? *space.whole : space.spread->runs[0].cost).bytes);
  }
  return bytes / std::max(problem.item_count(), 1);
}

}  // namespace shardwright::planning
