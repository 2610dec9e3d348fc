#include "shardwright/planner/lower_bound.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "shardwright/planner/ellipsoid.h"

namespace shardwright::planning {
namespace {

constexpr double kPrecision = 1e-4;  // Of the bound, as a share of it.
constexpr double kBranchPrecision = 2e-3;
constexpr double kRounding = 1e-12;  // More than the sums here can be off by.

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

struct Bill {
  double ratio = 0;  // To the worth of the supply. Above 1, it is a proof.
  std::vector<double> usage;
};

// Looks for the prices of the resources `priced` that make the bill largest against `supply`. It
// starts from the market's prices, and leaves the best ones there.
Bill largest_bill(const Relaxation& relaxation, const std::vector<double>& supply,
                  const std::vector<size_t>& priced, Market& market, Budget& budget) {
  std::vector<double> best_prices;
  Bill best;
  std::optional<Ellipsoid> region;
  std::vector<double> shares(priced.size());
  for (;;) {
    Bill bill{.usage = relaxation.demand(market, budget)};
    if (bill.usage.empty()) return {kInfinity};
    if (priced.empty()) return bill;
    bill.ratio = dot(market.prices, bill.usage) / dot(market.prices, supply);
    for (size_t i = 0; i < priced.size(); ++i)
      shares[i] = bill.usage[priced[i]] / supply[priced[i]];
    if (best.usage.empty() || bill.ratio > best.ratio) {
      best = std::move(bill);
      best_prices = market.prices;
    }
    double ceiling = std::ranges::max(shares);
    if (region) ceiling = std::min(ceiling, region->cut(shares, best.ratio));
    // Far from 1, the answer is plain, and the next target will want other prices anyway.
    const double precision = std::max(kPrecision / 4, std::abs(best.ratio - 1) / 16);
    if (ceiling <= best.ratio + precision || priced.size() == 1 || budget.exhausted()) break;

    if (!region) region.emplace(priced.size());
    const std::vector<double> weights = region->centre();
    for (size_t i = 0; i < priced.size(); ++i) {
      market.prices[priced[i]] = weights[i] / supply[priced[i]];
    }
    budget.spend(100.0 * static_cast<double>(priced.size()));
  }
  market.prices = best_prices;
  return best;
}

// As above, but a resource that is free stays so until it is found to be scarce, since each one
// that has a price makes the search much longer.
Bill largest_bill(const Relaxation& relaxation, const std::vector<double>& supply, Market& market,
                  Budget& budget) {
  std::vector<size_t> priced;
  for (size_t r = 0; r < supply.size(); ++r) {
    if (supply[r] <= 0) market.prices[r] = 0;
    if (market.prices[r] > 0) priced.push_back(r);
  }
  for (;;) {
    Bill bill = largest_bill(relaxation, supply, priced, market, budget);
    const size_t before = priced.size();
    for (size_t r = 0; r < bill.usage.size(); ++r) {
      const bool scarce = supply[r] > 0 && bill.usage[r] > supply[r] * std::max(bill.ratio, 1.0);
      if (scarce && std::ranges::count(priced, r) == 0) priced.push_back(r);
    }
    if (priced.size() == before || budget.exhausted()) return bill;
  }
}

// The least score at which the supply is worth the bill.
double break_even_ms(const std::vector<Supply>& supplies, const std::vector<double>& prices,
                     const std::vector<double>& usage) {
  double owed = dot(prices, usage) * (1 - kRounding);
  double per_ms = 0;
  for (size_t r = 0; r < supplies.size(); ++r) {
    owed -= prices[r] * (supplies[r].fixed + kRounding * std::abs(supplies[r].fixed));
    per_ms += prices[r] * supplies[r].per_ms;
  }
  return owed > 0 ? owed / per_ms : 0;
}

}  // namespace

LowerBound::LowerBound(const Problem& problem)
    : problem_(problem), by_link_(problem, classes_by_link(problem)) {}

double LowerBound::bound_within(const Relaxation& relaxation, Market& market, Budget& budget) {
  const std::vector<Supply> supplies = relaxation.supplies(market.slots, market.spreads);
  std::vector<double> amounts;
  amounts.reserve(supplies.size());
  for (const Supply& supply : supplies) {
    amounts.push_back(supply.fixed + supply.per_ms * market.target_ms);
  }
  market.is_sampled = relaxation.has_sample();
  Bill bill = largest_bill(relaxation, amounts, market, budget);
  if (std::exchange(market.is_sampled, false)) bill.usage = relaxation.demand(market, budget);
  return bill.usage.empty() ? kInfinity : break_even_ms(supplies, market.prices, bill.usage);
}

bool LowerBound::memory_refutes(const Relaxation& relaxation, SlotRule slots, Budget& budget) {
  Market market = relaxation.open_market(kInfinity, slots, budget);
  std::vector<double> amounts;
  for (const Supply& supply : relaxation.supplies(slots)) {
    amounts.push_back(supply.per_ms > 0 ? 0 : supply.fixed);
  }
  std::ranges::fill(market.prices, 1.0);
  return largest_bill(relaxation, amounts, market, budget).ratio > 1 + kRounding;
}

// A refuted target raises the bound to it; one that stands becomes the ceiling. Either way the
// break-even score is a good guess at where the two meet, so it is tried before the middle.
double LowerBound::bisect(const Relaxation& relaxation, SlotRule slots, const Branch& branch,
                          double ceiling_ms, Budget& budget) {
  const bool has_all_plans = branch.spreads.most_ms == kInfinity;
  const double precision = has_all_plans ? kPrecision : kBranchPrecision;
  double bound_ms = branch.bound_ms;
  double target_ms = bound_ms * (1 + precision);
  while (bound_ms * (1 + 1.5 * precision) < ceiling_ms && !budget.exhausted()) {
    Market market = relaxation.open_market(target_ms, slots, budget, branch.spreads);
    const double even_ms = bound_within(relaxation, market, budget);
    const double before_ms = bound_ms;
    bound_ms = std::max(bound_ms, std::min(even_ms, target_ms));
    if (even_ms <= target_ms) ceiling_ms = target_ms;
    if (has_all_plans && &relaxation == &by_link_ && slots.per_rank == 0 &&
        even_ms <= target_ms * 1.05 && (!budget.exhausted() || guide_prices_.empty())) {
      guide_prices_ = market.prices;
    }
    const double middle_ms = std::min(std::midpoint(bound_ms, ceiling_ms), 2 * bound_ms);
    const double guess_ms = even_ms * (1 + precision);
    target_ms =
        even_ms > before_ms && guess_ms < std::min(ceiling_ms, 8 * bound_ms) ? guess_ms : middle_ms;
  }
  return bound_ms;
}

void LowerBound::establish(Budget& budget) {
  const bool overfull = std::ranges::min(problem_.ranks, {}, &Rank::room_bytes).room_bytes < 0;
  if (overfull || memory_refutes(by_link_, {}, budget)) {
    bound_ms_ = kInfinity;
    return;
  }
  for (const Rank& rank : problem_.ranks) bound_ms_ = problem_.combine(bound_ms_, rank.base_ms);
  const Market market = by_link_.open_market(kInfinity, {}, budget);
  const std::vector<double> usage = by_link_.demand(market, budget);
  bound_ms_ = std::max(bound_ms_, break_even_ms(by_link_.supplies({}), market.prices, usage));

  // A bound that keeps doubling has met a shortage of memory that was too slight to prove above.
  constexpr double kMostGrowth = 1e9;
  if (bound_ms_ > 0) bound_ms_ = bisect(by_link_, {}, {bound_ms_}, bound_ms_ * kMostGrowth, budget);
}

// Slots tell most when a rank holds few shards, or an equal number of like ones.
std::vector<SlotRule> LowerBound::slot_rules(bool for_time) const {
  constexpr int kMostSlots = 64;
  std::vector<int> counts = {1, 2, 3, 4};
  const int per_rank = (problem_.item_count() - 1) / problem_.world_size();
  if (per_rank > 0 && per_rank <= kMostSlots) {
    std::erase(counts, per_rank);
    counts.insert(counts.begin(), per_rank);
  }
  const bool limited =
      std::ranges::max(problem_.ranks, {}, &Rank::room_bytes).room_bytes < kInfinity;
  std::vector<SlotRule> rules;
  for (const int count : counts) {
    if (for_time && !problem_.sums_ranks) rules.push_back({count, false});
    if (limited) rules.push_back({count, true});
  }
  return rules;
}

// A threshold tells most where it is the time of the smallest shard that many items can have.
std::vector<SlotRule> LowerBound::threshold_rules() const {
  const Rank& rank = problem_.ranks.back();
  std::vector<std::pair<double, double>> items;  // That time, and the time of the whole.
  double total_ms = 0;
  for (const Item& item : problem_.items) {
    const SearchSpace& space = problem_.spaces[item.space];
    if (!space.whole) continue;
    const std::optional<ColumnCuts>& cuts = space.columns;
    const ShardCost& least = cuts ? cuts->cost(round_up(cuts->least, cuts->step)) : *space.whole;
    items.emplace_back(rank.load(least).ms, rank.load(*space.whole).ms);
    total_ms += items.back().second;
  }
  std::ranges::sort(items);
  std::vector<SlotRule> rules;
  double below_ms = 0;
  double quantile = 0.1;
  for (const auto& [least_ms, whole_ms] : items) {
    below_ms += whole_ms;
    if (below_ms < quantile * total_ms) continue;
    quantile += 0.3;
    if (least_ms > (rules.empty() ? 0 : rules.back().threshold))
      rules.push_back({1, false, least_ms});
  }
  return rules;
}

void LowerBound::tighten(double score_ms, Budget& budget) {
  const Relaxation finest(problem_, finest_classes(problem_));
  const bool has_plan = score_ms < kInfinity;
  const auto attempt = [&](const Relaxation& relaxation, SlotRule slots) {
    if (bound_ms_ >= score_ms || budget.exhausted()) return;
    Budget part(budget.left() / 2);
    if (!has_plan) {
      if (memory_refutes(relaxation, slots, part)) bound_ms_ = kInfinity;
    } else if (Market market = relaxation.open_market(score_ms * (1 - 1e-9), slots, part);
               market.target_ms <= bound_ms_ ||
               bound_within(relaxation, market, part) > market.target_ms) {
      bound_ms_ = score_ms;
    } else if (bound_ms_ > 0) {
      bound_ms_ = bisect(relaxation, slots, {bound_ms_}, score_ms, part);
    }
    budget.spend(part.spent());
  };
  attempt(by_link_, {});
  if (finest.classes().count() > link_count()) attempt(finest, {});
  for (const SlotRule slots : slot_rules(has_plan)) attempt(by_link_, slots);
}

// It always works on the branch with the lowest bound, since only that one counts.
void LowerBound::branch_on_spreads(double score_ms, Budget& budget) {
  double most_ms = 0;
  for (const Item& item : problem_.items) {
    const std::optional<Spread>& spread = problem_.spaces[item.space].spread;
    if (spread) most_ms += common_ms(*spread);
  }
  if (most_ms == 0 || bound_ms_ == 0 || problem_.sums_ranks) return;
  std::vector<SlotRule> rules = threshold_rules();
  std::ranges::copy(slot_rules(true), std::back_inserter(rules));
  std::vector<Branch> branches = {{bound_ms_, {0, std::min(most_ms * (1 + 1e-9), score_ms)}}};
  const auto lowest = [&] { return std::ranges::min_element(branches, {}, &Branch::bound_ms); };
  while (!budget.exhausted()) {
    Branch& branch = *lowest();
    const auto [least_ms, highest_ms] = branch.spreads;
    const double width = (highest_ms - least_ms) / score_ms;
    if (width < kBranchPrecision || branch.bound_ms * (1 + 2 * kBranchPrecision) >= score_ms) break;
    if (width < 0.1) {
      for (auto rule = rules.begin(); rule != rules.end(); ++rule) {
        const double before_ms = branch.bound_ms;
        branch.bound_ms = bisect(by_link_, *rule, branch, score_ms, budget);
        // The rule that helped here is the likeliest to help the next branch.
        if (branch.bound_ms > before_ms) std::rotate(rules.begin(), rule, rule + 1);
        if (&*lowest() != &branch) break;
      }
      if (&*lowest() != &branch) continue;
    }
    Branch upper = branch;
    branch.spreads.most_ms = upper.spreads.least_ms = std::midpoint(least_ms, highest_ms);
    for (Branch* half : {&branch, &upper})
      half->bound_ms = bisect(by_link_, {}, *half, score_ms, budget);
    branches.push_back(upper);
  }
  bound_ms_ = lowest()->bound_ms;
}

std::vector<Load> LowerBound::rank_prices() const {
  std::vector<Load> prices(problem_.ranks.size(), {.ms = 1});
  if (link_count() == 1 || guide_prices_.empty()) return prices;
  const double dearest = std::ranges::max(std::span(guide_prices_).first(link_count()));
  if (dearest <= 0) return prices;
  for (const RankGroup& group : by_link_.classes().by_set[0]) {
    for (const int rank : group.positions) {
      prices[rank] = {std::max(guide_prices_[group.class_index] / dearest, 1e-3),
                      guide_prices_[link_count() + group.class_index] / dearest};
    }
  }
  return prices;
}

Advice LowerBound::advise(double target_ms, double memory_price_scale, Budget& budget) const {
  Market market = by_link_.open_market(target_ms, {}, budget);
  if (!guide_prices_.empty()) market.prices = guide_prices_;
  for (int c = 0; c < link_count(); ++c) market.prices[link_count() + c] *= memory_price_scale;
  return {by_link_.shapes(market, budget), rank_prices()};
}

}  // namespace shardwright::planning
