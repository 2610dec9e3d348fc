// Plan quality on the benchmark's problems. It does not depend on the machine, so it is a test.

#include <algorithm>
#include <cmath>
#include <fstream>
#include <numeric>
#include <sstream>

#include <gtest/gtest.h>

#include "shardwright/core/footprint.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/formats/topology_json.h"
#include "shardwright/planner/inference_cost.h"
#include "shardwright/planner/planner.h"

namespace shardwright {
namespace {

struct Baseline {
  std::string line;
  Model model;
  Topology topology;
  double stock_ms = 0;
  double tuned_ms = 0;
  double best_known_ms = 0;
};

std::vector<Baseline> read_baselines() {
  std::ifstream file("bench/planner/planner_baselines.csv");
  std::vector<Baseline> baselines;
  std::string line;
  for (std::getline(file, line); std::getline(file, line);) {
    std::ranges::replace(line, ',', ' ');
    Baseline& baseline = baselines.emplace_back(line);
    Topology& topology = baseline.topology;
    topology.compute_device = DeviceType::kCuda;
    std::string workload;
    std::istringstream(line) >> workload >> topology.world_size >> topology.local_world_size >>
        topology.memory_bytes.emplace_back() >> baseline.stock_ms >> baseline.tuned_ms >>
        baseline.best_known_ms;
    baseline.model = read_config("configs/" + workload + ".json").model;
  }
  return baselines;
}

TEST(Quality, BeatsTorchRecOnItsOwnCostModel) {
  const std::vector<Baseline> baselines = read_baselines();
  ASSERT_EQ(baselines.size(), 20);
  double over_stock = 1;
  double over_tuned = 1;
  double mean_gap = 0;
  for (const Baseline& baseline : baselines) {
    SCOPED_TRACE(baseline.line);
    const PlanResult result =
        plan_model(baseline.model, baseline.topology, {.cost_model = CostModelKind::kTorchRec});
    const PlanEstimate& estimate = *result.plan.value().estimate;
    EXPECT_LE(estimate.score_ms, baseline.tuned_ms * 1.001);
    EXPECT_LE(estimate.lower_bound_ms,
              baseline.best_known_ms * (1 + 1e-6));  // The file has 7 digits.
    EXPECT_LE(certified_gap(estimate), 0.07);
    over_stock *= std::pow(baseline.stock_ms / estimate.score_ms, 1.0 / 20);
    over_tuned *= std::pow(baseline.tuned_ms / estimate.score_ms, 1.0 / 20);
    mean_gap += certified_gap(estimate) / 20;
  }
  EXPECT_GE(over_stock, 1.29);
  EXPECT_GE(over_tuned, 1.055);
  EXPECT_LE(mean_gap, 0.02);
}

// At tolerance 0, with memory raised where needed to 10% over the real bytes.
std::vector<double> inference_gaps(Serving serving) {
  std::vector<double> gaps;
  for (Baseline& baseline : read_baselines()) {
    Topology& topology = baseline.topology;
    topology.serving = serving;
    int64_t real_bytes = 0;
    for (const TableConfig& table : baseline.model.modules[0].tables) {
      real_bytes +=
          shard_footprint(table, ShardingType::kTableWise, {whole_block(table)}, topology, 512)
              .total_bytes();
    }
    topology.memory_bytes[0] = std::max(
        topology.memory_bytes[0], ceil_div(real_bytes * 11, int64_t{10} * topology.world_size));
    gaps.push_back(certified_gap(
        *plan_model(baseline.model, topology, {.tolerance = 0}).plan.value().estimate));
  }
  return gaps;
}

double mean_of(const std::vector<double>& values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

TEST(Quality, CertifiesASmallGapUnderTheInferenceModel) {
  const std::vector<double> gaps = inference_gaps(Serving::kLocal);
  EXPECT_LE(std::ranges::max(gaps), 0.10);
  EXPECT_LE(mean_of(gaps), 0.04);
}

TEST(Quality, CertifiesASmallGapAcrossProcesses) {
  std::vector<double> gaps;
  for (const Serving serving : {Serving::kPerRank, Serving::kFrontEnd, Serving::kSameBatch})
    std::ranges::copy(inference_gaps(serving), std::back_inserter(gaps));
  EXPECT_LE(std::ranges::max(gaps), 0.15);
  EXPECT_LE(mean_of(gaps), 0.03);
}

TEST(Profiles, StateEveryConstantAndMatchTheDefaults) {
  for (const std::string name : {"cpu_host", "a100_x8", "h100_x8"}) {
    const Topology profile =
        complete_topology(read_topology("configs/topologies/" + name + ".json"));
    EXPECT_EQ(effective_costs(profile), profile.costs) << name;
    EXPECT_EQ(effective_costs({.compute_device = profile.compute_device}) == profile.costs,
              name != "h100_x8")
        << name;
    EXPECT_EQ(parse_topology(parse_json(format_topology(profile), name)), profile);
  }
}

TEST(Profiles, AFileOverridesOnlyTheConstantsThatItStates) {
  const Topology base = {.costs = {.shard_ns = 1, .id_ns = 2}};
  const Topology topology = parse_topology(parse_json(R"({"costs": {"id_ns": 7}})", "test"), base);
  EXPECT_EQ(topology.costs, (CostConstants{.shard_ns = 1, .id_ns = 7}));
}

}  // namespace
}  // namespace shardwright
