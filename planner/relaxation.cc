#include "shardwright/planner/relaxation.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace shardwright::planning {
namespace {

// Rounding must never rule a shard out, or give it a slot too many.
constexpr double kLenience = 1 + 1e-12;

// Some shards of one cost, on ranks of one group.
struct Purchase {
  const RankGroup* group = nullptr;
  ShardCost cost;
  double count = 1;
  bool takes_slots = true;
};

struct Offer {
  double price = kInfinity;
  const RankGroup* group = nullptr;
};

Load least_shard(const Spread& spread, const RankGroup& group) {
  Load least{kInfinity, kInfinity};
  for (const Spread::Run& run : spread.runs) {
    if (group.count_within(run) == 0) continue;
    const Load load = group.best.load(run.cost);
    least = {std::min(least.ms, load.ms), std::min(least.bytes, load.bytes)};
  }
  return least;
}

// One from each run of spaces that are alike in size.
std::vector<std::pair<size_t, int>> sample_spaces(const Problem& problem,
                                                  const std::vector<int>& items_per_space) {
  constexpr size_t kSampleSize = 500;
  const size_t count = problem.spaces.size();
  if (count < 5 * kSampleSize) return {};
  std::vector<size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(
      order, {}, [&](size_t m) { return problem.spaces[m].whole.value_or(ShardCost{}).bytes; });
  std::vector<std::pair<size_t, int>> sample;
  for (size_t run = 0; run < kSampleSize; ++run) {
    const size_t begin = run * count / kSampleSize;
    const size_t end = (run + 1) * count / kSampleSize;
    sample.emplace_back(order[std::midpoint(begin, end)], 0);
    for (size_t i = begin; i < end; ++i) sample.back().second += items_per_space[order[i]];
  }
  return sample;
}

}  // namespace

double common_ms(const Spread& spread) {
  if (spread.rank_set != 0) return 0;
  const auto compute_ms = [](const Spread::Run& run) { return run.cost.compute_ms; };
  return compute_ms(std::ranges::min(spread.runs, {}, compute_ms));
}

// Finds the cheapest option of one search space after another.
class Relaxation::Shopper {
 public:
  Shopper(const Relaxation& relaxation, const Market& market, Budget& budget)
      : relaxation_(relaxation),
        problem_(relaxation.problem_),
        classes_(relaxation.classes_),
        market_(market),
        budget_(budget),
        limit_ms_(problem_.sums_ranks ? kInfinity : market.target_ms * kLenience) {}

  // False if no option fits.
  bool shop(size_t space_index) {
    const SearchSpace& space = problem_.spaces[space_index];
    shop_without_spread(space_index, false);
    if (space.spread) consider_spread(*space.spread, market_.must_spread[space_index]);
    shape_.must_spread = market_.must_spread[space_index];
    return best_price_ < kInfinity;
  }

  bool shop_without_spread(size_t space_index, bool any_will_do) {
    const SearchSpace& space = problem_.spaces[space_index];
    groups_ = &classes_.by_set[space.rank_set];
    best_price_ = kInfinity;
    budget_.spend(15.0 * static_cast<double>(groups_->size()));
    if (market_.must_spread[space_index]) return false;
    if (space.whole) {
      const Offer offer = best_offer(*space.whole);
      consider(Cut::kWhole, offer.price, {{offer.group, *space.whole}});
    }
    if (space.rows) consider_rows(space, relaxation_.most_rows_[space_index]);
    if (any_will_do && best_price_ < kInfinity) return true;
    if (space.columns && least_price(*space.columns) < best_price_) {
      consider_columns(*space.columns, space.table->embedding_dim);
    }
    return best_price_ < kInfinity;
  }

  const Shape& shape() const { return shape_; }

  void add_usage(double items, std::vector<double>& usage) const {
    if (shape_.cut == Cut::kSpread) usage[spread_resource()] += items * spread_ms_;
    for (const Purchase& purchase : basket_) {
      const int index = purchase.group->class_index;
      const Load load = purchase.group->best.load(purchase.cost);
      const double count = items * purchase.count;
      usage[time_resource(index)] += count * load.ms;
      usage[classes_.count() + index] += count * load.bytes;
      if (purchase.takes_slots) usage.back() += count * slots(index, load);
    }
  }

 private:
  int time_resource(int class_index) const { return problem_.sums_ranks ? 0 : class_index; }

  size_t spread_resource() const { return market_.prices.size() - 2; }

  Load room_in(const RankGroup& group) const {
    const Load reserved = market_.reserved[group.class_index];
    return {limit_ms_ - group.best.base_ms - std::max(reserved.ms, market_.spreads.least_ms),
            group.best.room_bytes - reserved.bytes};
  }

  double slots(int class_index, Load load) const {
    const SlotRule rule = market_.slots;
    if (rule.per_rank == 0) return 0;
    const Load left = room_in(classes_.by_set[0][class_index]);
    const double used = rule.by_bytes ? load.bytes : load.ms;
    const double room = rule.by_bytes ? left.bytes : left.ms;
    if (used <= 0) return 0;
    if (const double least = std::min(rule.threshold, room / 2); least > 0) {
      if (used < least) return 0;
      return used > (room - least) * kLenience ? 1 : used / (room * kLenience);
    }
    return std::max(std::ceil((rule.per_rank + 1) * used / (room * kLenience)) - 1, 0.0);
  }

  double price_without_slots(const RankGroup& group, Load load) const {
    return market_.prices[time_resource(group.class_index)] * load.ms +
           market_.prices[classes_.count() + group.class_index] * load.bytes;
  }

  // kInfinity if the shard does not fit.
  double price(const RankGroup& group, const ShardCost& cost) const {
    const Load load = group.best.load(cost);
    const Load room = room_in(group);
    if (load.bytes > room.bytes || load.ms > room.ms) return kInfinity;
    return price_without_slots(group, load) +
           market_.prices.back() * slots(group.class_index, load);
  }

  Offer best_offer(const ShardCost& cost) const {
    Offer best;
    for (const RankGroup& group : *groups_) {
      const double asked = price(group, cost);
      if (asked < best.price) best = {asked, &group};
    }
    return best;
  }

  // Whether or not they fit.
  Offer best_offer_of_bytes(int64_t bytes) const {
    Offer best;
    for (const RankGroup& group : *groups_) {
      const double asked = price_without_slots(group, {.bytes = static_cast<double>(bytes)});
      if (asked < best.price) best = {asked, &group};
    }
    return best;
  }

  // No cut costs less, in whatever classes its shards lie. It spares most tables the knapsack.
  double least_price(const ColumnCuts& cuts) const {
    const ShardCost& total = cuts.least_total;
    double compute = kInfinity;
    double traffic = kInfinity;
    double memory = kInfinity;
    double pro_rata = kInfinity;
    for (const RankGroup& group : *groups_) {
      const auto lower = [&](double& least, const ShardCost& cost) {
        least = std::min(least, price_without_slots(group, group.best.load(cost)));
      };
      lower(compute, {.compute_ms = total.compute_ms});
      lower(traffic, {.traffic_bytes = total.traffic_bytes});
      lower(memory, {.bytes = total.bytes});
      lower(pro_rata, cuts.least_pro_rata);
    }
    return std::max(compute + traffic + memory, pro_rata);
  }

  void consider(Cut cut, double asked, std::initializer_list<Purchase> basket) {
    if (asked >= best_price_) return;
    best_price_ = asked;
    shape_.cut = cut;
    shape_.widths.clear();
    basket_.assign(basket);
  }

  void consider_spread(const Spread& spread, bool is_reserved) {
    scratch_.clear();
    spread_ms_ = common_ms(spread);
    if (spread_ms_ > market_.spreads.most_ms * kLenience) return;
    // Its own time may be part of what the range has set aside.
    is_reserved |= spread_ms_ > 0 && market_.spreads.least_ms > 0;
    double total = spread_ms_ * market_.prices[spread_resource()];
    for (const RankGroup& group : classes_.by_set[spread.rank_set]) {
      for (const Spread::Run& run : spread.runs) {
        const double count = group.count_within(run);
        if (count == 0) continue;
        const Load load = group.best.load(run.cost);
        const Load room = room_in(group);
        const bool overfull = room.ms < 0 || room.bytes < 0 || load.bytes > group.best.room_bytes;
        if (is_reserved && overfull) return;
        total += count * (is_reserved ? price_without_slots(group, load) : price(group, run.cost));
        scratch_.push_back({&group, run.cost, count, !is_reserved});
      }
    }
    if (total >= best_price_) return;
    consider(Cut::kSpread, total, {});
    basket_.swap(scratch_);
  }

  // Pays for the fewest shards that could hold the rows, where shards are cheapest. The rows go to
  // one group, and also pay whatever more the shards that they fill cost there.
  void consider_rows(const SearchSpace& space, const std::vector<int64_t>& most_rows) {
    const RowCuts& cuts = *space.rows;
    const auto rows = static_cast<double>(space.table->rows());
    const Offer shard = best_offer(cuts.per_shard);
    const Offer rounding = best_offer_of_bytes(cuts.rounding_bytes);
    ShardCost all_rows = cuts.all_rows;
    all_rows.bytes -= cuts.rounding_bytes;
    Offer contents;
    double filled_shards = 0;
    double tallest = 0;
    double room_rows = 0;
    for (size_t g = 0; g < groups_->size(); ++g) {
      const RankGroup& group = (*groups_)[g];
      const double asked = price(group, cuts.per_shard);
      if (asked == kInfinity) continue;
      const Load all = group.best.load(all_rows);
      const double spare_ms = room_in(group).ms - group.best.load(cuts.per_shard).ms;
      auto height = static_cast<double>(most_rows[g]);
      if (all.ms > 0) height = std::min(height, std::floor(spare_ms / all.ms * rows * kLenience));
      if (height < 1) continue;
      tallest = std::max(tallest, height);
      room_rows += height * group.count();
      const double filled = price_without_slots(group, all) + (asked - shard.price) * rows / height;
      if (filled >= contents.price) continue;
      contents = {filled, &group};
      filled_shards = rows / height;
    }
    if (room_rows * kLenience < rows) return;
    const double count = std::max(std::ceil(rows / tallest / kLenience), 2.0);
    consider(Cut::kRows, count * shard.price + contents.price + rounding.price,
             {{shard.group, cuts.per_shard, count - filled_shards},
              {contents.group, cuts.per_shard, filled_shards},
              {contents.group, all_rows, 1, false},
              {rounding.group, {.bytes = cuts.rounding_bytes}, 1, false}});
  }

  // A knapsack over widths, in steps; the last shard takes the columns that are left.
  void consider_columns(const ColumnCuts& cuts, int64_t dim) {
    const int64_t fewest = ceil_div(cuts.least, cuts.step);
    const int64_t most = (dim - cuts.least) / cuts.step;
    single_.assign(most + 1, kInfinity);
    covering_.assign(most + 1, kInfinity);
    covering_[0] = 0;
    double total = kInfinity;
    int64_t covered = 0;
    for (int64_t n = fewest; n <= most; ++n) {
      single_[n] = best_offer(cuts.by_width[2 * n]).price;
      double least = single_[n];
      for (int64_t last = fewest; last <= n / 2; ++last) {
        least = std::min(least, covering_[n - last] + single_[last]);
      }
      covering_[n] = least;
      const double asked = least + best_offer(cuts.cost(dim - n * cuts.step)).price;
      if (asked < total) {
        total = asked;
        covered = n;
      }
    }
    const auto widths = static_cast<double>(most - fewest + 1);
    budget_.spend(widths * (widths / 8 + 8.0 * static_cast<double>(groups_->size())));
    if (total >= best_price_) return;

    consider(Cut::kColumns, total, {});
    shape_.widths.push_back(dim - covered * cuts.step);
    while (covered > 0) {
      int64_t last = fewest;
      while (covering_[covered - last] + single_[last] > covering_[covered]) ++last;
      shape_.widths.push_back(last * cuts.step);
      covered -= last;
    }
    for (const int64_t width : shape_.widths) {
      basket_.push_back({best_offer(cuts.cost(width)).group, cuts.cost(width)});
    }
  }

  const Relaxation& relaxation_;
  const Problem& problem_;
  const RankClasses& classes_;
  const Market& market_;
  Budget& budget_;
  double limit_ms_;

  const std::vector<RankGroup>* groups_ = nullptr;
  double best_price_ = kInfinity;
  Shape shape_;
  std::vector<Purchase> basket_;
  double spread_ms_ = 0;  // The common_ms() of the search space at hand.

  std::vector<Purchase> scratch_;
  std::vector<double> single_;    // By steps: the price of one shard that wide.
  std::vector<double> covering_;  // By steps: the least price of shards that wide together.
};

Relaxation::Relaxation(const Problem& problem, RankClasses classes)
    : problem_(problem),
      classes_(std::move(classes)),
      items_per_space_(problem.spaces.size()),
      most_rows_(problem.spaces.size()) {
  for (const Item& item : problem.items) ++items_per_space_[item.space];
  sample_ = sample_spaces(problem, items_per_space_);
  for (size_t m = 0; m < problem.spaces.size(); ++m) {
    const SearchSpace& space = problem.spaces[m];
    if (!space.rows) continue;
    for (const RankGroup& group : classes_.by_set[space.rank_set]) {
      most_rows_[m].push_back(problem.most_rows(space, group.best.room_bytes));
    }
  }
}

std::vector<Supply> Relaxation::supplies(SlotRule slots, SpreadRange spreads) const {
  const int count = classes_.count();
  std::vector<Supply> result(2 * count + 2);
  if (spreads.most_ms < kInfinity) result[result.size() - 2].fixed = spreads.most_ms;
  for (int c = 0; c < count; ++c) {
    Supply& time = result[problem_.sums_ranks ? 0 : c];
    time.fixed -= classes_.totals[c].ms;
    time.per_ms = problem_.sums_ranks ? 1 : classes_.by_set[0][c].count();
    if (classes_.totals[c].bytes < kInfinity) result[count + c].fixed = classes_.totals[c].bytes;
  }
  result.back().fixed = static_cast<double>(slots.per_rank) * problem_.world_size();
  return result;
}

Market Relaxation::open_market(double target_ms, SlotRule slots, Budget& budget,
                               SpreadRange spreads) const {
  Market market{.target_ms = target_ms,
                .slots = slots,
                .spreads = spreads,
                .must_spread = std::vector<bool>(problem_.spaces.size()),
                .reserved = std::vector<Load>(classes_.count())};
  for (const Supply& supply : supplies(slots)) market.prices.push_back(supply.per_ms > 0 ? 1 : 0);
  Shopper shopper(*this, market, budget);
  // Each reservation can leave another table with no other option.
  constexpr int kMostPasses = 16;
  bool changed = true;
  for (int pass = 0; changed && pass < kMostPasses; ++pass) {
    changed = false;
    for (size_t m = 0; m < problem_.spaces.size(); ++m) {
      const std::optional<Spread>& spread = problem_.spaces[m].spread;
      if (!spread || market.must_spread[m] || shopper.shop_without_spread(m, true)) continue;
      changed = market.must_spread[m] = true;
      for (const RankGroup& group : classes_.by_set[spread->rank_set]) {
        if (group.count() < classes_.by_set[0][group.class_index].count()) continue;
        const Load least = least_shard(*spread, group);
        Load& reserved = market.reserved[group.class_index];
        reserved =
            reserved + Load{items_per_space_[m] * least.ms, items_per_space_[m] * least.bytes};
      }
    }
  }
  return market;
}

std::vector<double> Relaxation::demand(const Market& market, Budget& budget) const {
  std::vector<double> usage(market.prices.size());
  Shopper shopper(*this, market, budget);
  for (size_t i = 0; i < (market.is_sampled ? sample_.size() : problem_.spaces.size()); ++i) {
    const auto [m, items] = market.is_sampled ? sample_[i] : std::pair(i, items_per_space_[i]);
    if (!shopper.shop(m)) return {};
    shopper.add_usage(items, usage);
  }
  return usage;
}

std::vector<Shape> Relaxation::shapes(const Market& market, Budget& budget) const {
  std::vector<Shape> result;
  result.reserve(problem_.spaces.size());
  Shopper shopper(*this, market, budget);
  for (size_t m = 0; m < problem_.spaces.size(); ++m) {
    result.push_back(shopper.shop(m) ? shopper.shape() : Shape{});
  }
  return result;
}

}  // namespace shardwright::planning
