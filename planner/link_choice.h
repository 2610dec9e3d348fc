// Shares items among ranks whose links differ in speed.
//
// At the bound's prices many items cost nearly the same on two links, and alike ones would all
// choose the same. So those with most to lose choose first, and the rest take the room that is
// left.

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "shardwright/planner/layout.h"

namespace shardwright::planning {

// By item: the ms_per_traffic_byte of the ranks that it should go to, if it is among `items` and
// some have room within `limit_ms`. Those items are not in the layout, and may lie whole anywhere.
// `prices` are as in Advice.
std::vector<std::optional<double>> choose_links(const Layout& layout, std::span<const int> items,
                                                std::span<const Load> prices, double limit_ms);

}  // namespace shardwright::planning
