#include "shardwright/planner/rank_classes.h"

#include <algorithm>
#include <map>
#include <utility>

namespace shardwright::planning {
namespace {

// The price search needs rounds in proportion to the square of this.
constexpr int kMostClasses = 5;

// Splits every class by `trait`, unless that makes too many. There are at most three links.
template <typename Trait>
void refine(std::vector<int>& class_of, const Trait& trait) {
  std::map<std::pair<int, double>, int> classes;
  std::vector<int> finer(class_of.size());
  for (size_t rank = 0; rank < class_of.size(); ++rank) {
    const std::pair<int, double> key(class_of[rank], trait(static_cast<int>(rank)));
    finer[rank] = classes.try_emplace(key, classes.size()).first->second;
    if (classes.size() > kMostClasses) return;
  }
  class_of = std::move(finer);
}

std::vector<int> link_of_each_rank(const Problem& problem) {
  std::vector<int> class_of(problem.ranks.size());
  refine(class_of, [&](int rank) { return problem.ranks[rank].ms_per_traffic_byte; });
  return class_of;
}

// Classes must be numbered in the order of their lowest ranks.
RankClasses gather(const Problem& problem, const std::vector<int>& class_of) {
  RankClasses classes{.totals = std::vector<Load>(std::ranges::max(class_of) + 1)};
  for (int rank = 0; rank < problem.world_size(); ++rank) {
    Load& total = classes.totals[class_of[rank]];
    total = total + Load{problem.ranks[rank].base_ms, problem.ranks[rank].room_bytes};
  }
  for (const std::vector<int>& set : problem.rank_sets) {
    std::vector<RankGroup>& groups = classes.by_set.emplace_back();
    for (int position = 0; position < std::ssize(set); ++position) {
      const Rank& rank = problem.ranks[set[position]];
      const int index = class_of[set[position]];
      auto group = std::ranges::find(groups, index, &RankGroup::class_index);
      if (group == groups.end()) group = groups.insert(group, {index, rank});
      group->best.base_ms = std::min(group->best.base_ms, rank.base_ms);
      group->best.room_bytes = std::max(group->best.room_bytes, rank.room_bytes);
      group->positions.push_back(position);
    }
  }
  return classes;
}

}  // namespace

int RankGroup::count_within(const Spread::Run& run) const {
  return static_cast<int>(std::ranges::lower_bound(positions, run.end) -
                          std::ranges::lower_bound(positions, run.begin));
}

RankClasses classes_by_link(const Problem& problem) {
  return gather(problem, link_of_each_rank(problem));
}

RankClasses finest_classes(const Problem& problem) {
  constexpr size_t kMostSetsTried = 16;
  std::vector<int> class_of = link_of_each_rank(problem);
  for (size_t s = 1; s < std::min(problem.rank_sets.size(), kMostSetsTried); ++s) {
    refine(class_of,
           [&](int rank) { return std::ranges::binary_search(problem.rank_sets[s], rank); });
  }
  refine(class_of, [&](int rank) { return problem.ranks[rank].room_bytes; });
  refine(class_of, [&](int rank) { return problem.ranks[rank].base_ms; });
  return gather(problem, class_of);
}

}  // namespace shardwright::planning
