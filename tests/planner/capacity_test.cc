// Sizing a fleet: the queueing model against a simulation, and the search on random questions.

#include "shardwright/server/capacity/capacity.h"

#include <algorithm>
#include <cmath>
#include <queue>

#include <gtest/gtest.h>

#include "shardwright/core/footprint.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/core/random.h"
#include "shardwright/server/capacity/capacity_report.h"
#include "shardwright/tests/planner/mentions_all.h"
#include "shardwright/tests/planner/problems.h"
#include "shardwright/tests/support/errors.h"

namespace shardwright::server {
namespace {

constexpr int64_t kGigabyte = 1000 * kMegabyte;

// Poisson arrivals, with service times from 0.13 to 1.87 of the mean: a variance of 0.25.
double simulated_p99_wait_ms(int cores, double service_ms, double qps) {
  Random random(1);
  std::priority_queue<double, std::vector<double>, std::greater<>> free_at;
  for (int core = 0; core < cores; ++core) free_at.push(0);
  std::vector<double> waits_ms;
  for (double now = 0; waits_ms.size() < 400'000; now -= 1000 / qps * std::log(1 - random.unit())) {
    const double start = std::max(now, free_at.top());
    free_at.pop();
    free_at.push(start + service_ms * (0.134 + 1.732 * random.unit()));
    waits_ms.push_back(start - now);
  }
  std::ranges::sort(waits_ms);
  return waits_ms[waits_ms.size() * 99 / 100];
}

TEST(Queueing, WaitsAreThoseOfASimulation) {
  for (const int cores : {1, 4, 16}) {
    for (const double utilization : {0.7, 0.9}) {
      const Replica replica{{.dense_ms = 2}, cores};
      const double qps = utilization * cores * 500;
      const double simulated_ms = simulated_p99_wait_ms(cores, 2, qps);
      EXPECT_NEAR(replica.p99_ms(qps) - replica.p99_ms(0), simulated_ms, 0.2 * simulated_ms)
          << cores << " " << utilization;
      EXPECT_NEAR(replica.most_qps(replica.p99_ms(qps)), qps, 1e-6 * qps);
    }
    EXPECT_TRUE(std::isinf(Replica({.dense_ms = 2}, cores).p99_ms(cores * 500)));
  }
}

Model model_with(int tables, int64_t megabytes) {
  std::vector<TableConfig> configs;
  configs.reserve(tables);
  for (int t = 0; t < tables; ++t) {
    configs.push_back(sized_table(std::to_string(t), megabytes));
    configs.back().pooling_factors = {20};
  }
  return model_of(configs, 64);
}

Capacity capacity_of(const Model& model, int64_t gigabytes, const CapacityQuestion& question,
                     Spill spill = Spill::kNone) {
  return plan_capacity(model, {.memory_bytes = {gigabytes * kGigabyte}, .spill = spill},
                       {.effort = 0.1}, question);
}

TEST(Capacity, MeetsTheTargetWithAReplicaLostAndRoomForAReload) {
  for (int seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Model model =
        model_with(static_cast<int>(random.between(2, 12)), random.between(100, 9000));
    CapacityQuestion question{std::pow(10, 1 + 4 * random.unit()), 20 + 30 * random.unit(),
                              static_cast<int>(random.between(1, 32))};
    question.dense.ms = 3 * random.unit();
    const Capacity found = capacity_of(model, 32, question);
    EXPECT_LE(found.p99_ms(), question.p99_ms);
    EXPECT_GE(found.sizing.replicas, 2);
    if (found.live_replicas() > 1) {
      EXPECT_GT(found.sizing.replica.p99_ms(question.qps /
                                            static_cast<double>(found.live_replicas() - 1)),
                question.p99_ms);
    }
    const Topology topology = topology_for_plan({}, found.plan);
    EXPECT_EQ(found.sizing.machines(), topology.world_size * found.plan.fleet->replicas);
    for (const Footprint& rank :
         rank_footprints(model, topology, place_plan(model, topology, found.plan)))
      EXPECT_LE(2 * rank.table_bytes + found.server_bytes, 32 * kGigabyte);

    question.world_size = topology.world_size + 1;
    EXPECT_GE(capacity_of(model, 32, question).sizing.machines(), found.sizing.machines());
    question.world_size.reset();
    question.qps *= 3;
    EXPECT_GE(capacity_of(model, 32, question).sizing.machines(), found.sizing.machines());
  }
}

TEST(Capacity, CountsDenseLayersIdMapsAndSpill) {
  Model model = model_with(4, 10'000);
  CapacityQuestion question{20'000, 50, 8};
  question.dense.ms = 0.1;
  const Capacity plain = capacity_of(model, 128, question);
  EXPECT_EQ(plain.plan.world_size, 1);
  question.dense.ms = 4;
  EXPECT_GT(capacity_of(model, 128, question).sizing.machines(), 4 * plain.sizing.machines());

  question.qps = 10;
  EXPECT_EQ(capacity_of(model, 16, question).plan.world_size, 6);
  const Capacity spilled = capacity_of(model, 16, question, Spill::kDisk);
  EXPECT_EQ(spilled.sizing.machines(), 2);
  EXPECT_GT(spilled.sizing.replica.work.lookup_ms, 2 * plain.sizing.replica.work.lookup_ms);
  EXPECT_TRUE(mentions_all(summarize_capacity(spilled), {"extrapolated", "spill"}));

  for (TableConfig& table : model.modules[0].tables) table.id_map = {IdMapKind::kKeys};
  const Capacity mapped = capacity_of(complete_model(model), 128, question);
  EXPECT_GT(mapped.shard_bytes, plain.shard_bytes);
  EXPECT_GT(mapped.sizing.replica.work.lookup_ms, plain.sizing.replica.work.lookup_ms);
}

TEST(Capacity, SaysWhatLimitsIt) {
  const auto cause = [](const Model& model, int64_t gigabytes,
                        const CapacityQuestion& question) -> std::string {
    try {
      capacity_of(model, gigabytes, question);
    } catch (const Error& error) {
      return error.kind() == ErrorKind::kNoPlan ? error.what() : "another error";
    }
    return "a fleet";
  };
  const Model model = model_with(4, 100);
  EXPECT_TRUE(mentions_all(cause(model, 8, {.qps = 10, .p99_ms = 5, .dense = {8}}),
                           {"the dense layers limit it", "8 ms"}));
  EXPECT_TRUE(mentions_all(cause(model, 8, {10, 0.1}), {"messages limit it"}));
  EXPECT_TRUE(mentions_all(cause(model, 8, {1e11, 50}), {"the load limits it", "10000"}));
  const Model whole = model_of({sized_table("big", 20'000, only(ShardingType::kTableWise))});
  EXPECT_TRUE(mentions_all(cause(whole, 8, {10, 50}), {"memory limits it", "'big'"}));
  EXPECT_FALSE(capacity_of(whole, 32, {10, 50}).has_room_for_reload);
  EXPECT_TRUE(mentions_all(refusal([&] { capacity_of(model, 8, {0, 50}); }), {"qps is 0"}));
  EXPECT_TRUE(mentions_all(refusal([&] { capacity_of(model, 8, {10, NAN}); }), {"p99_ms is nan"}));
  EXPECT_TRUE(mentions_all(refusal([&] { plan_capacity(model, {}, {}, {10, 50}); }),
                           {"the memory of a machine"}));
}

TEST(Capacity, ThreadsAreSharedOnlyToMeetATightTarget) {
  Model model = model_with(40, 10);
  model.batch_size = 2048;
  CapacityQuestion question{.qps = 5, .p99_ms = 1000, .cores = 16, .dense = {0.01}};
  EXPECT_EQ(capacity_of(model, 8, question).sizing.replica.threads, 1);
  question.p99_ms = 0.9 * Replica{capacity_of(model, 8, question).sizing.replica.work}.p99_ms(0);
  EXPECT_GT(capacity_of(model, 8, question).sizing.replica.threads, 1);
}

}  // namespace
}  // namespace shardwright::server
