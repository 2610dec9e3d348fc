#include "shardwright/planner/spread_choice.h"

#include <algorithm>

#include "shardwright/planner/layout.h"

namespace shardwright::planning {
namespace {

struct Candidate {
  int item = 0;
  double extra_bytes = 0;
  double saved_ms_per_byte = 0;
};

// As if every rank were like `rank`.
Load spread_load(const Spread& spread, const Rank& rank) {
  Load total;
  for (const Spread::Run& run : spread.runs) {
    const Load each = rank.load(run.cost);
    total = total + Load{each.ms * (run.end - run.begin), each.bytes * (run.end - run.begin)};
  }
  return total;
}

}  // namespace

std::vector<Spreading> choose_spreads(const Problem& problem, const Advice& advice,
                                      SpreadPolicy policy) {
  double room_bytes = 0;
  for (const Rank& rank : problem.ranks) room_bytes += rank.room_bytes;
  const double large_bytes = policy.split_above * room_bytes / problem.world_size();
  const Rank& typical = problem.ranks.back();

  std::vector<Spreading> choices(problem.items.size(), Spreading::kNo);
  std::vector<Candidate> candidates;
  double used_bytes = 0;
  int64_t shards = 0;
  for (int item = 0; item < problem.item_count(); ++item) {
    const SearchSpace& space = problem.space_of(item);
    const Shape& shape = advice.shapes[problem.items[item].space];
    const Load whole = typical.load(space.whole.value_or(ShardCost{}));
    used_bytes += whole.bytes;
    if (!space.spread) continue;
    const Load extra = spread_load(*space.spread, typical) - whole;
    const bool is_large = policy.most_split > 0 && space.spread->type == ShardingType::kRowWise &&
                          whole.bytes > large_bytes;
    if (!space.whole || (shape.must_spread && shards < kMostNeededSpreadShards) ||
        (is_large && shards < 8 * kMostSpreadShards)) {
      choices[item] = Spreading::kRequired;
      if (space.whole && !shape.must_spread) --policy.most_split;
      used_bytes += extra.bytes;
      shards += problem.shard_count(*space.spread);
    } else if (shape.cut == Cut::kSpread && !space.spread->only_rank_0_serves) {
      candidates.push_back({item, extra.bytes, -extra.ms / std::max(extra.bytes, 1.0)});
    }
  }
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::saved_ms_per_byte);
  for (const Candidate& candidate : candidates) {
    const double most_bytes =
        std::max(policy.most_fullness * room_bytes, used_bytes) + 1e-6 * room_bytes;
    if (used_bytes + candidate.extra_bytes > most_bytes || shards >= kMostSpreadShards) continue;
    choices[candidate.item] = Spreading::kAdvised;
    used_bytes += candidate.extra_bytes;
    shards += problem.shard_count(*problem.space_of(candidate.item).spread);
  }
  return choices;
}

}  // namespace shardwright::planning
