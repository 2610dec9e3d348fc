// The fit, on times that are made up from known constants. Nothing here is timed.

#include <gtest/gtest.h>

#include "shardwright/core/random.h"
#include "shardwright/inference/calibration/fit.h"
#include "shardwright/inference/calibration/least_squares.h"

namespace shardwright {
namespace {

constexpr CostConstants kLookups = {.shard_ns = 60,
                                    .bag_ns = 2.5,
                                    .id_ns = 1.25,
                                    .cache_line_ns = 0.5,
                                    .value_ns = 0.03,
                                    .packed_value_ns = 0.02,
                                    .route_ns = 3,
                                    .write_gb_per_s = 20,
                                    .miss_ns = 6,
                                    .miss_line_ns = 2,
                                    .cache_mb = 24,
                                    .zipf_exponent = 1.05,
                                    .call_ns = 400};

std::vector<Measurement> as_predicted(const std::vector<Probe>& probes,
                                      const CostConstants& costs) {
  std::vector<Measurement> measurements;
  measurements.reserve(probes.size());
  for (const Probe& probe : probes) measurements.push_back({probe, probe.predicted_ms(costs)});
  return measurements;
}

// The fit rounds to three digits.
void expect_same(const CostConstants& fitted, const CostConstants& expected) {
  for (const auto& [name, member] : kCostFields) {
    ASSERT_EQ((fitted.*member).has_value(), (expected.*member).has_value()) << name;
    const double value = (expected.*member).value_or(0);
    EXPECT_NEAR((fitted.*member).value_or(0), value, 0.005 * value) << name;
  }
}

TEST(Calibration, TheProbesTellEveryLookupConstantApart) {
  expect_same(fit_lookup_costs(as_predicted(lookup_probes(), kLookups), 1.05), kLookups);
}

TEST(Calibration, NoiseAndABusySpellLeaveThePredictionsRight) {
  const std::vector<Measurement> truth = as_predicted(lookup_probes(), kLookups);
  std::vector<Measurement> noisy = truth;
  Random random(1);
  for (Measurement& measurement : noisy) measurement.ms *= 0.95 + 0.1 * random.unit();
  for (size_t i = 30; i < 38; ++i) noisy[i].ms *= 3;
  EXPECT_LT(median_error(truth, fit_lookup_costs(noisy, 1.05)), 0.025);  // The noise's own median.
}

TEST(Calibration, StatesOnlyTheLinksThatTheGroupHas) {
  CostConstants one_host = kLookups;
  one_host.remote_route_ns = 7;
  one_host.remote_shard_ns = 200;
  CostConstants lone_ranks = one_host;
  one_host.intra_host_gb_per_s = 3.5;
  one_host.intra_host_message_us = 40;
  lone_ranks.inter_host_gb_per_s = 0.8;
  lone_ranks.inter_host_message_us = 90;
  CostConstants both = lone_ranks;
  both.intra_host_gb_per_s = 3.5;
  for (const auto& [ranks, on_host, costs] :
       {std::tuple(2, 2, one_host), {3, 3, one_host}, {2, 1, lone_ranks}, {24, 8, both}}) {
    SCOPED_TRACE(testing::Message() << ranks << " ranks, " << on_host << " on a host");
    expect_same(fit_message_costs(as_predicted(message_probes(ranks, on_host), costs), kLookups),
                costs);
  }
}

TEST(Calibration, TimesThatMakeNoSenseStillGiveAValidTopology) {
  Random random(2);
  const auto at_random = [&](const std::vector<Probe>& probes) {
    std::vector<Measurement> measurements = as_predicted(probes, kLookups);
    for (Measurement& measurement : measurements) measurement.ms = 1e-4 + random.unit();
    return measurements;
  };
  const CostConstants lookups = fit_lookup_costs(at_random(lookup_probes()), 1.05);
  EXPECT_NO_THROW(
      complete_topology({.costs = fit_message_costs(at_random(message_probes(2, 2)), lookups)}));
}

TEST(LeastSquares, HoldsAnUnknownAtZeroRatherThanBelow) {
  // Without the bound x would be (3, -1). The third unknown is in no equation.
  const RobustFit fit = fit_non_negative({{{1, 0, 0}, 3}, {{1, 0, 0}, 3}, {{1, 1, 0}, 2}});
  EXPECT_NEAR(fit.x[0], 3, 0.02);
  EXPECT_EQ(fit.x[1], 0);
  EXPECT_EQ(fit.x[2], 0);
  EXPECT_NEAR(fit.mean_error, 1.0 / 3, 0.01);
}

}  // namespace
}  // namespace shardwright
