#include "shardwright/planner/skew.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "shardwright/core/id_space.h"
#include "shardwright/core/limits.h"

namespace shardwright {
namespace {

// The integral of x^-exponent from 1 to `end`.
double popularity_up_to(double end, double exponent) {
  const double power = 1 - exponent;
  return power == 0 ? std::log(end) : std::expm1(power * std::log(end)) / power;
}

// The sum over rows of min(the draws that a row expects, 1).
double capped_draws(double draws, double rows, double exponent) {
  const double draws_of_first = draws / popularity_up_to(rows + 1, exponent);
  if (draws_of_first <= 1) return draws;
  if (std::log(draws_of_first) >= exponent * std::log(rows + 1)) return rows;
  const double last_full = std::pow(draws_of_first, 1 / exponent);
  return last_full - 1 + last_full * popularity_up_to((rows + 1) / last_full, exponent);
}

// A row that expects d draws is reached with probability 1 - e^-d, which is the mean of min(d, t)
// for an exponential t. These stand for t: its mean in each of several equally likely slices.
constexpr int kSlices = 8;
std::array<double, kSlices> exponential_slices() {
  const auto mass_above = [](int slice) {  // The integral of t e^-t from the slice's start.
    const double chance = 1 - static_cast<double>(slice) / kSlices;
    return slice == kSlices ? 0 : chance * (1 - std::log(chance));
  };
  std::array<double, kSlices> means{};
  for (int i = 0; i < kSlices; ++i) means[i] = kSlices * (mass_above(i) - mass_above(i + 1));
  return means;
}

// Of the draws, the share that the `top` most popular rows get. Rank k stands for k - 0.5 to k +
// 0.5.
double share_of_top(double top, double rows, double exponent) {
  return popularity_up_to(2 * top + 1, exponent) / popularity_up_to(2 * rows + 1, exponent);
}

// As distinct_rows(), but slowly, and true even to the few repeats among draws that are nearly all
// different. It adds up ranges of ranks that grow by a twentieth.
double precise_distinct_rows(double draws, double rows, double exponent) {
  double distinct = 0;
  for (int64_t first = 1; static_cast<double>(first) <= rows; first += first / 20 + 1) {
    const auto begin = static_cast<double>(first);
    const double end = std::min(begin + std::floor(begin / 20) + 1, rows + 1);
    const double share =
        share_of_top(end - 1, rows, exponent) - share_of_top(begin - 1, rows, exponent);
    distinct -= (end - begin) * std::expm1(-draws * share / (end - begin));
  }
  return distinct;
}

// The cache hits about as often as one that held the most popular rows in this share of its slots.
// At exponents from 0.6 to 1.2 and shares from 1% to 50%, tests hold that to within 3 points.
constexpr double kUsefulSlots = 0.68;

}  // namespace

double distinct_rows(double draws, double rows, double exponent) {
  static const std::array<double, kSlices> kCaps = exponential_slices();
  double sum = 0;
  for (const double cap : kCaps) sum += cap * capped_draws(draws / cap, rows, exponent);
  return sum / kSlices;
}

double expected_hit_rate(double cached_share, double rows, double exponent) {
  if (cached_share >= 1) return 1;
  const double useful = kUsefulSlots * cached_share;
  const double popular = share_of_top(useful * rows, rows, exponent);
  // The other slots hold any of the other rows.
  return std::lerp(popular, 1.0, (cached_share - useful) / (1 - useful));
}

void DistinctIds::add(const TensorView& ids) {
  for (int64_t i = 0; i < ids.rows() && now_.distinct < kMostDistinct; ++i) {
    const int64_t id = index_at(ids, i);
    if (id == kPrunedId) continue;
    ++now_.ids;
    if (seen_.insert(id).second && std::has_single_bit<uint64_t>(++now_.distinct))
      doublings_.push_back(now_);
  }
  if (now_.distinct == kMostDistinct) std::unordered_set<int64_t>().swap(seen_);
}

std::vector<DistinctCount> DistinctIds::growth() const {
  std::vector<DistinctCount> counts = doublings_;
  if (!counts.empty() && counts.back().ids < now_.ids) counts.push_back(now_);
  return counts;
}

// Once most rows have been seen, the count says little of their popularity. So it takes the last
// count of at most half of them.
double fit_zipf_exponent(std::span<const DistinctCount> growth, int64_t rows) {
  constexpr int kHalvings = 30;
  const auto beyond = std::ranges::upper_bound(growth, rows / 2, {}, &DistinctCount::distinct);
  const DistinctCount count = beyond == growth.begin() ? *beyond : *std::prev(beyond);
  double low = 0;
  double high = kMaxZipfExponent;
  for (int i = 0; i < kHalvings; ++i) {
    const double middle = std::midpoint(low, high);
    const double reached =
        precise_distinct_rows(static_cast<double>(count.ids), static_cast<double>(rows), middle);
    (reached > static_cast<double>(count.distinct) ? low : high) = middle;
  }
  return low;
}

}  // namespace shardwright
