#include "shardwright/planner/greedy.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <tuple>

#include "shardwright/planner/fitting.h"
#include "shardwright/planner/link_choice.h"

namespace shardwright::planning {
namespace {

// Once a shard has somewhere to go, no more ranks than this are weighed for it.
constexpr size_t kMostRanksWeighed = 256;

class GreedyPlacer {
 public:
  GreedyPlacer(const Problem& problem, const Advice& advice, GreedyStyle style, Budget& budget)
      : problem_(problem),
        advice_(advice),
        style_(style),
        spreading_(choose_spreads(problem, advice, style.spreads)),
        budget_(budget),
        layout_(problem),
        limit_ms_(problem.sums_ranks ? kInfinity : style.target_ms) {
    const double target_ms = style.target_ms;
    Load supply;
    double needed_bytes = 0;
    for (const Rank& rank : problem.ranks) supply = supply + Load{rank.base_ms, rank.room_bytes};
    for (int item = 0; item < problem.item_count(); ++item) needed_bytes += size_of(item).bytes;
    const double ranks = problem.world_size();
    const double spare_ms =
        (problem.sums_ranks ? target_ms / ranks : target_ms) - supply.ms / ranks;
    unit_ = {spare_ms > 0 ? spare_ms : 1, std::max(supply.bytes / ranks, 1.0)};
    const double fullness = std::min(needed_bytes / (unit_.bytes * ranks), 1.0);
    memory_weight_ = fullness * fullness * fullness * fullness;
  }

  Layout run() && {
    for (int item = 0; style_.kept != nullptr && item < problem_.item_count(); ++item)
      layout_.assign(item, (*style_.kept)[item]);
    std::vector<int> order = placing_order();
    const std::span<int> last =
        std::ranges::stable_partition(order, [&](int item) { return !follows_link(item); });
    for (const int item : std::span(order).first(order.size() - last.size())) place(item);
    if (!last.empty()) links_ = choose_links(layout_, last, advice_.prices, limit_ms_);
    for (const int item : last) place(item);
    return std::move(layout_);
  }

 private:
  bool follows_link(int item) const {
    const SearchSpace& space = problem_.space_of(item);
    return style_.follows_links && spreading_[item] == Spreading::kNo && space.whole &&
           space.rank_set == 0;
  }

  void place(int item) {
    if (layout_.assignments()[item].is_placed()) return;
    if (!links_.empty()) only_link_ = links_[item];
    std::optional<Assignment> assignment = in_shape(item, limit_ms_);
    if (!assignment && only_link_) assignment = cheapest_within(item, limit_ms_);
    only_link_.reset();
    if (!assignment) assignment = somehow(item);
    layout_.assign(item, *assignment);
  }

  const Shape& shape_of(int item) const { return advice_.shapes[problem_.items[item].space]; }

  Load size_of(int item) const {
    const SearchSpace& space = problem_.space_of(item);
    const Rank& rank = problem_.ranks[problem_.rank_sets[space.rank_set].back()];
    return rank.load(space.whole ? *space.whole : space.spread->runs[0].cost);
  }

  // Items with no choice of ranks come first, and those with little choice next.
  std::vector<int> placing_order() const {
    std::vector<std::tuple<bool, size_t, double, int>> keys;
    for (int item = 0; item < problem_.item_count(); ++item) {
      const Load size = size_of(item);
      const SearchSpace& space = problem_.space_of(item);
      const bool goes_first = spreading_[item] == Spreading::kRequired ||
                              (spreading_[item] == Spreading::kAdvised && style_.spreads_first);
      keys.emplace_back(!goes_first, problem_.rank_sets[space.rank_set].size(),
                        -std::max(size.ms / unit_.ms, size.bytes / unit_.bytes), item);
    }
    std::ranges::sort(keys);
    std::vector<int> order;
    order.reserve(keys.size());
    for (const auto& key : keys) order.push_back(std::get<3>(key));
    return order;
  }

  // The rank, apart from those taken, where the shard adds least to the sum of squared loads.
  std::optional<int> best_rank(int item, const ShardCost& cost, double limit_ms,
                               std::span<const Piece> taken) {
    const std::vector<int>& allowed = problem_.rank_sets[problem_.space_of(item).rank_set];
    const double per_ms2 = 1 / (unit_.ms * unit_.ms);
    const double per_byte = memory_weight_ / unit_.bytes;
    const double per_price = 2 * style_.loyalty / unit_.ms;
    std::optional<int> best;
    double least = kInfinity;
    size_t at = allowed.size() > kMostRanksWeighed ? next_start_ % allowed.size() : 0;
    size_t weighed = 0;
    for (; weighed < allowed.size() && !(best && weighed >= kMostRanksWeighed); ++weighed) {
      const int index = allowed[at];
      at = at + 1 < allowed.size() ? at + 1 : 0;
      const Rank& rank = problem_.ranks[index];
      if (only_link_ && rank.ms_per_traffic_byte != *only_link_) continue;
      const Load added = rank.load(cost);
      const Load now = layout_.load(index);
      if (now.ms + added.ms > limit_ms || now.bytes + added.bytes > rank.room_bytes) continue;
      const Load price = advice_.prices[index];
      const double slowing = added.ms * (2 * (now.ms - least_base_ms_) + added.ms);
      const double filling = added.bytes * (2 * now.bytes + added.bytes) / rank.room_bytes;
      const double harm = per_ms2 * price.ms * slowing + per_byte * filling +
                          per_price * (price.ms * added.ms + price.bytes * added.bytes);
      const bool is_better =
          !best || harm < least || (harm == least && now.bytes < layout_.load(*best).bytes);
      if (is_better && std::ranges::find(taken, index, &Piece::rank) == taken.end()) {
        least = harm;
        best = index;
      }
    }
    next_start_ += weighed;
    budget_.spend(2.0 * static_cast<double>(weighed));
    return best;
  }

  std::optional<Assignment> whole(int item, double limit_ms) {
    const SearchSpace& space = problem_.space_of(item);
    const auto rank = space.whole ? best_rank(item, *space.whole, limit_ms, {}) : std::nullopt;
    if (!rank) return std::nullopt;
    return Assignment{Cut::kWhole, {{*rank, 1}}};
  }

  std::optional<Assignment> spread(int item, double limit_ms) {
    const bool allowed = spreading_[item] == Spreading::kRequired || layout_.may_spread(item);
    if (!allowed || !spread_fits(layout_, item, limit_ms, budget_)) return std::nullopt;
    return Assignment{Cut::kSpread};
  }

  std::optional<Assignment> cut(int item, Cut axis, double limit_ms) {
    if (style_.headroom > 0 && unit_.bytes < kInfinity) {
      auto roomy =
          cut_to_fit(layout_, item, axis, {limit_ms, style_.headroom * unit_.bytes}, budget_);
      if (roomy) return roomy;
    }
    return cut_to_fit(layout_, item, axis, {limit_ms, 0, only_link_}, budget_);
  }

  std::optional<Assignment> in_shape(int item, double limit_ms) {
    const Shape& shape = shape_of(item);
    if (spreading_[item] != Spreading::kNo) {
      return spread(item, spreading_[item] == Spreading::kRequired ? kInfinity : limit_ms);
    }
    if (shape.cut == Cut::kWhole || shape.cut == Cut::kSpread) return whole(item, limit_ms);
    if (shape.cut == Cut::kRows) return cut(item, Cut::kRows, limit_ms);
    Assignment assignment{Cut::kColumns};
    for (const int64_t width : shape.widths) {
      const ShardCost& cost = problem_.space_of(item).columns->cost(width);
      const std::optional<int> rank = best_rank(item, cost, limit_ms, assignment.pieces);
      if (!rank) return std::nullopt;
      assignment.pieces.push_back({*rank, width});
    }
    return assignment;
  }

  std::optional<Assignment> cheapest_within(int item, double limit_ms) {
    std::optional<Assignment> best = whole(item, limit_ms);
    if (best && spreading_[item] == Spreading::kNo) return best;
    double least_ms = best ? total_load(problem_, item, *best).ms : kInfinity;
    for (const std::optional<Assignment>& option :
         {cut(item, Cut::kColumns, limit_ms), cut(item, Cut::kRows, limit_ms),
          spread(item, limit_ms)}) {
      const double ms = option ? total_load(problem_, item, *option).ms : kInfinity;
      if (ms < least_ms) {
        least_ms = ms;
        best = option;
      }
    }
    return best;
  }

  Assignment somehow(int item) {
    if (auto assignment = cheapest_within(item, limit_ms_)) return *assignment;
    const std::optional<Assignment> at_any_time = cheapest_within(item, kInfinity);
    if (!at_any_time) return overfilling(item);
    for (const double rise : {0.005, 0.015, 0.04, 0.1, 0.25, 0.6, 1.5, 4.0, 10.0}) {
      const double limit_ms = limit_ms_ + rise * unit_.ms;
      if (auto assignment = cheapest_within(item, limit_ms)) {
        limit_ms_ = limit_ms;
        return *assignment;
      }
    }
    return *at_any_time;
  }

  Assignment overfilling(int item) const {
    const SearchSpace& space = problem_.space_of(item);
    if (!space.whole) return {Cut::kSpread};
    const int emptiest = std::ranges::max(problem_.rank_sets[space.rank_set], {}, [&](int rank) {
      return problem_.ranks[rank].room_bytes - layout_.load(rank).bytes;
    });
    return {Cut::kWhole, {{emptiest, 1}}};
  }

  const Problem& problem_;
  const Advice& advice_;
  GreedyStyle style_;
  std::vector<Spreading> spreading_;
  Budget& budget_;
  Layout layout_;
  double limit_ms_;
  double least_base_ms_ = std::ranges::min(problem_.ranks, {}, &Rank::base_ms).base_ms;
  Load unit_;                 // What an average rank has to give.
  double memory_weight_ = 0;  // Near 0 until memory is nearly full.
  size_t next_start_ = 0;
  std::vector<std::optional<double>> links_;  // From choose_links().
  std::optional<double> only_link_;           // For the item at hand.
};

}  // namespace

Layout place_greedily(const Problem& problem, const Advice& advice, GreedyStyle style,
                      Budget& budget) {
  budget.spend(150.0 * problem.item_count());
  return GreedyPlacer(problem, advice, style, budget).run();
}

}  // namespace shardwright::planning
