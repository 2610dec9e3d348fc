#include "shardwright/inference/calibration/fit.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "shardwright/inference/calibration/least_squares.h"

namespace shardwright {
namespace {

using C = CostConstants;
using Constant = std::optional<double> C::*;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// Stands for a speed too high to measure.
constexpr double kMostGbPerS = 1000;

// Time is linear in every other constant that is fitted, and in the inverses of these.
bool is_speed(Constant constant) {
  return constant == &C::write_gb_per_s || constant == &C::intra_host_gb_per_s ||
         constant == &C::inter_host_gb_per_s;
}

// The measurements justify no more than three digits.
double rounded(double value) { return std::stod(fmt::format("{:.3g}", value)); }

CostConstants with_free(CostConstants costs, std::span<const Constant> constants) {
  for (const Constant constant : constants) costs.*constant = is_speed(constant) ? kInfinity : 0;
  return costs;
}

struct Fit {
  CostConstants costs;
  double mean_error = kInfinity;
};

// Minimizes relative errors. An unknown that no probe depends on stays as it is in `known`.
Fit fit_unknowns(std::span<const Measurement> measurements, const CostConstants& known,
                 std::span<const Constant> unknowns) {
  const CostConstants without = with_free(known, unknowns);
  std::vector<Equation> equations;
  std::vector<bool> matters(unknowns.size());
  for (const auto& [probe, ms] : measurements) {
    const double known_ms = probe.predicted_ms(without);
    Equation& equation = equations.emplace_back(Equation{.target = 1 - known_ms / ms});
    for (size_t u = 0; u < unknowns.size(); ++u) {
      CostConstants unit = without;
      unit.*unknowns[u] = 1;
      equation.terms.push_back((probe.predicted_ms(unit) - known_ms) / ms);
      if (equation.terms.back() > 0) matters[u] = true;
    }
  }
  const RobustFit solved = fit_non_negative(equations);
  Fit fit{known, solved.mean_error};
  for (size_t u = 0; u < unknowns.size(); ++u) {
    if (!matters[u]) continue;
    const double x = solved.x[u];
    fit.costs.*unknowns[u] = rounded(is_speed(unknowns[u]) ? 1 / std::max(x, 1 / kMostGbPerS) : x);
  }
  return fit;
}

}  // namespace

CostConstants fit_lookup_costs(std::span<const Measurement> measurements, double zipf_exponent) {
  constexpr Constant kUnknowns[] = {&C::shard_ns,      &C::bag_ns,         &C::id_ns,
                                    &C::cache_line_ns, &C::value_ns,       &C::packed_value_ns,
                                    &C::route_ns,      &C::write_gb_per_s, &C::miss_ns,
                                    &C::miss_line_ns,  &C::call_ns};
  // Time is not linear in the size of the cache, so each of these is tried.
  Fit best;
  for (const double cache_mb : {1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128}) {
    const Fit fit = fit_unknowns(measurements,
                                 {.cache_mb = cache_mb, .zipf_exponent = zipf_exponent}, kUnknowns);
    if (fit.mean_error < best.mean_error) best = fit;
  }
  return best.costs;
}

CostConstants fit_message_costs(std::span<const Measurement> measurements,
                                const CostConstants& lookup_costs) {
  constexpr Constant kUnknowns[] = {&C::remote_route_ns,       &C::remote_shard_ns,
                                    &C::intra_host_gb_per_s,   &C::inter_host_gb_per_s,
                                    &C::intra_host_message_us, &C::inter_host_message_us};
  return fit_unknowns(measurements, lookup_costs, kUnknowns).costs;
}

double median_error(std::span<const Measurement> measurements, const CostConstants& costs) {
  std::vector<double> errors;
  errors.reserve(measurements.size());
  for (const auto& [probe, ms] : measurements) {
    errors.push_back(std::abs(probe.predicted_ms(costs) / ms - 1));
  }
  std::ranges::sort(errors);
  return errors[errors.size() / 2];
}

}  // namespace shardwright
