// Plans whose shards spill.

#include <algorithm>

#include <gtest/gtest.h>

#include "shardwright/core/cache_layout.h"
#include "shardwright/core/footprint.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/planner/planner.h"
#include "shardwright/planner/report/text_report.h"
#include "shardwright/planner/review.h"
#include "shardwright/planner/skew.h"
#include "shardwright/tests/planner/mentions_all.h"
#include "shardwright/tests/planner/problems.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/zipf.h"

namespace shardwright {
namespace {

TableConfig read_table(const std::string& name, int64_t megabytes, double ids,
                       double exponent = 1.05) {
  TableConfig table = sized_table(name, megabytes);
  table.pooling_factors = {ids};
  table.zipf_exponent = exponent;
  return table;
}

Topology spilling(Topology topology) {
  topology.spill = spill_of(topology.compute_device);
  return topology;
}

int64_t cache_bytes(const ShardingPlan& plan, size_t table) {
  int64_t bytes = 0;
  for (const ShardStorage& storage : plan.tables[table].storage) bytes += storage.cache_bytes;
  return bytes;
}

TEST(SpillPlans, NothingSpillsThatFits) {
  const Model model = model_of({sized_table("a", 60), sized_table("b", 60)});
  EXPECT_EQ(plan_model(model, spilling(cpu_ranks(2, 100))).plan.value().tables,
            plan_model(model, cpu_ranks(2, 100)).plan.value().tables);
  EXPECT_TRUE(mentions_all(plan_model(model, spilling(cpu_ranks(1))).warnings.at(0),
                           {"no memory is given"}));
}

TEST(SpillPlans, MemoryGoesWhereItSavesTheMostReads) {
  const Model model = model_of({read_table("busy", 500, 50), read_table("quiet", 500, 1),
                                read_table("even", 20, 20, 0), read_table("tiny", 1, 1)});
  const ShardingPlan plan = plan_model(model, spilling(cpu_ranks(1, 100))).plan.value();
  EXPECT_GT(cache_bytes(plan, 0), 20 * cache_bytes(plan, 1));
  EXPECT_GT(cache_bytes(plan, 1), 0);
  EXPECT_TRUE(plan.tables[2].storage.empty());
  EXPECT_NEAR(static_cast<double>(plan.estimate->ranks[0].bytes), 100 * kMegabyte, 64);
}

TEST(SpillPlans, NoOtherSharingOfTwoCachesScoresBetter) {
  const Model model = model_of({read_table("a", 300, 10, 0.7), read_table("b", 200, 4, 1.2)});
  const Topology topology = spilling(cpu_ranks(1, 50));
  ShardingPlan plan = plan_model(model, topology).plan.value();
  const PlanEstimate ours = *plan.estimate;
  for (int64_t megabytes = 1; megabytes < 50; ++megabytes) {
    plan.tables[0].storage = {{Spill::kDisk, megabytes * kMegabyte}};
    plan.tables[1].storage = {{Spill::kDisk, (50 - megabytes) * kMegabyte}};
    const double score_ms = review_plan(model, topology, plan, {}).estimate.score_ms;
    EXPECT_LT(ours.score_ms, 1.002 * score_ms);
    EXPECT_LE(ours.lower_bound_ms, score_ms);
  }
  EXPECT_LT(certified_gap(ours), 0.05);
}

TEST(SpillPlans, OneTableUsesTheMemoryOfEveryRank) {
  for (const Serving serving : {Serving::kLocal, Serving::kPerRank}) {
    Topology topology = spilling(cpu_ranks(4, 25));
    topology.serving = serving;
    const ShardingPlan plan =
        plan_model(model_of({read_table("t", 2000, 10)}), topology).plan.value();
    for (const RankEstimate& rank : plan.estimate->ranks)
      EXPECT_NEAR(static_cast<double>(rank.bytes), 25 * kMegabyte, 64);
  }
}

TEST(SpillPlans, RandomProblemsGetValidPlansAboveTheirBounds) {
  int spilled = 0;
  for (uint64_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    auto [model, topology, options] = random_problem(seed, 20'000);
    if (options.torchrec_compatible || options.cost_model == CostModelKind::kTorchRec) continue;
    for (int64_t& bytes : topology.memory_bytes) bytes /= 2;
    const PlanResult result = plan_model(model, topology = spilling(topology), options);
    if (!result.plan) continue;
    const PlanReview review = review_plan(model, topology, *result.plan, options);
    EXPECT_TRUE(review.violations.empty());
    EXPECT_LE(result.plan->estimate->lower_bound_ms, review.estimate.score_ms);
    spilled += std::ranges::any_of(review.placement, &TablePlacement::spills) ? 1 : 0;
    ShardingPlan read = parse_plan(parse_json(format_plan(*result.plan, topology), "the plan"));
    EXPECT_EQ(place_plan(model, topology, read), review.placement);
  }
  EXPECT_GT(spilled, 40);
}

TEST(SpillPlans, WhatSpillsToTheHostFitsItsMemory) {
  const Model model =
      model_of({read_table("a", 60, 5), read_table("b", 60, 5), read_table("c", 60, 5)});
  Topology gpu = spilling(
      complete_topology({.compute_device = DeviceType::kCuda, .memory_bytes = {100 * kMegabyte}}));
  const auto host_bytes = [&] {
    return rank_footprints(model, gpu,
                           place_plan(model, gpu, plan_model(model, gpu).plan.value()))[0]
        .host_bytes;
  };
  EXPECT_EQ(host_bytes(), 180 * kMegabyte);
  const ShardingPlan roomy = plan_model(model, gpu).plan.value();
  gpu.host_memory_bytes = 130 * kMegabyte;
  EXPECT_EQ(host_bytes(), 120 * kMegabyte);
  EXPECT_TRUE(mentions_all(check_plan(model, gpu, roomy).violations.at(0),
                           {"host 0 spill", "host_memory"}));
  EXPECT_FALSE(place_plan(model, cpu_ranks(1), roomy)[0].spills());
  gpu.host_memory_bytes = 100 * kMegabyte;
  EXPECT_TRUE(
      mentions_all(describe_no_plan(plan_model(model, gpu)), {"host_memory", "--host-memory"}));
}

TEST(SpillPlans, WithoutAPlanItIsARemedyOrTheCauseSaysThatItWasTried) {
  const Model model = model_of({sized_table("t", 5000)});
  EXPECT_TRUE(
      mentions_all(describe_no_plan(plan_model(model, cpu_ranks(1, 100))), {"--spill disk"}));
  const PlanResult result = plan_model(model, spilling(cpu_ranks(1, 1)));
  EXPECT_TRUE(
      mentions_all(describe_no_plan(result), {"even behind the smallest row caches", "--memory"}));
  EXPECT_LT(result.diagnosis.remedies.at(0).amount, 10 * kMegabyte);

  Topology wrong = cpu_ranks(1, 100);
  wrong.spill = Spill::kHost;
  EXPECT_EQ(refusal([&] { plan_model(model, wrong); }),
            "spill is host, but ranks on device cpu spill to disk");
}

TEST(SpillPlans, AWrittenPlanStatesStorageForATableOrForAShard) {
  const Model model = model_of({sized_table("t", 64)});
  const auto check = [&](const std::string& fields, DeviceType device = DeviceType::kCpu) {
    const ShardingPlan plan = parse_plan(
        parse_json(R"({"plan": {"ebc": {"t": {"sharding_type": "row_wise", "ranks": [0, 1], )" +
                       fields + "}}}}",
                   "the plan"));
    EXPECT_EQ(parse_plan(parse_json(format_plan(plan, {}), "the copy")), plan);
    return check_plan(model, topology_for_plan({.compute_device = device}, plan), plan);
  };
  const std::string on_disk = R"("spill": "disk", "cache_bytes": "1MiB")";
  EXPECT_EQ(check(on_disk).placement[0].shards[1].storage, (ShardStorage{Spill::kDisk, 1 << 20}));
  const PlanCheck one = check(
      on_disk +
      R"(, "shards": [{"shard_offsets": [0, 0], "shard_sizes": [10, 60], "spill": "none"}, {"shard_offsets": [10, 0], "shard_sizes": [999990, 60]}])");
  EXPECT_FALSE(one.placement[0].shards.at(0).storage.spills());
  EXPECT_TRUE(one.placement[0].shards.at(1).storage.spills());
  EXPECT_TRUE(mentions_all(check(on_disk, DeviceType::kCuda).violations.at(0),
                           {"'t'", "a GPU spills to host"}));
  EXPECT_TRUE(mentions_all(check(R"("spill": "disk", "cache_bytes": 100)").violations.at(0),
                           {"must be at least"}));
  EXPECT_TRUE(mentions_all(refusal([&] { check(R"("spill": "disk")"); }), {"cache_bytes"}));
  EXPECT_TRUE(mentions_all(refusal([&] { check(R"("cache_bytes": 5)"); }), {"spill"}));
}

TEST(SpillPlans, TheReportGivesTheExpectedHitRate) {
  const Model model = model_of({read_table("even", 100, 2, 0)});
  Topology quarter = spilling(cpu_ranks(1));
  quarter.memory_bytes = {
      CacheSizes(model.modules[0].tables[0], {0, 0, 1'562'500, 60}, 4, Spill::kDisk)
          .bytes_for(390'625)};
  const Placement placement = place_plan(model, quarter, plan_model(model, quarter).plan.value());
  EXPECT_TRUE(
      mentions_all(explain_plan(break_down(model, quarter, placement, CostModelKind::kInference)),
                   {"spilled to disk", "25.0% hits", "768 misses"}));
}

TEST(Skew, TheFitFindsTheExponentOfZipfIds) {
  for (const int64_t rows : {5000, 10'000'000}) {
    for (const double exponent : {0.0, 0.8, 1.05, 1.3}) {
      const Zipf zipf(rows, exponent);
      Random random(1);
      std::vector<int64_t> ids(100'000);
      for (int64_t& id : ids) id = zipf.draw(random);
      DistinctIds counter;
      counter.add(view_of(ids));
      const double fitted = fit_zipf_exponent(counter.growth(), rows);
      const auto size = static_cast<double>(rows);
      EXPECT_NEAR(expected_hit_rate(0.05, size, fitted), expected_hit_rate(0.05, size, exponent),
                  0.05)
          << rows << " " << exponent << " " << fitted;
    }
  }
}

}  // namespace
}  // namespace shardwright
