#include "shardwright/planner/link_choice.h"

#include <algorithm>
#include <utility>

namespace shardwright::planning {
namespace {

struct Link {
  Rank rank;  // One of those that have it.
  Load price;
  Load room;  // Of all of them.

  double price_of(const ShardCost& cost) const {
    const Load load = rank.load(cost);
    return price.ms * load.ms + price.bytes * load.bytes;
  }
  bool has_room(const ShardCost& cost) const {
    const Load load = rank.load(cost);
    return load.ms <= room.ms && load.bytes <= room.bytes;
  }
};

std::vector<Link> list_links(const Layout& layout, std::span<const Load> prices, double limit_ms) {
  std::vector<Link> links;
  for (int r = 0; r < layout.problem().world_size(); ++r) {
    const Rank& rank = layout.problem().ranks[r];
    auto link = std::ranges::find_if(links, [&](const Link& known) {
      return known.rank.ms_per_traffic_byte == rank.ms_per_traffic_byte;
    });
    if (link == links.end()) link = links.insert(link, {rank, prices[r]});
    link->room = link->room + Load{limit_ms, rank.room_bytes} - layout.load(r);
  }
  return links;
}

}  // namespace

std::vector<std::optional<double>> choose_links(const Layout& layout, std::span<const int> items,
                                                std::span<const Load> prices, double limit_ms) {
  const Problem& problem = layout.problem();
  std::vector<Link> links = list_links(layout, prices, limit_ms);
  const auto sort_links = [&](const ShardCost& cost) {
    std::ranges::stable_sort(links, {}, [&](const Link& link) { return link.price_of(cost); });
  };
  std::vector<std::pair<double, int>> order;  // By the best price over the second best.
  for (const int item : items) {
    const ShardCost& cost = *problem.space_of(item).whole;
    sort_links(cost);
    const double second = links[std::min<size_t>(1, links.size() - 1)].price_of(cost);
    order.emplace_back(second > 0 ? links[0].price_of(cost) / second : 1, item);
  }
  std::ranges::sort(order);

  std::vector<std::optional<double>> choices(problem.items.size());
  for (const auto& [ratio, item] : order) {
    const ShardCost& cost = *problem.space_of(item).whole;
    sort_links(cost);
    const auto link = std::ranges::find_if(links, [&](const Link& l) { return l.has_room(cost); });
    if (link == links.end()) continue;
    link->room = link->room - link->rank.load(cost);
    choices[item] = link->rank.ms_per_traffic_byte;
  }
  return choices;
}

}  // namespace shardwright::planning
