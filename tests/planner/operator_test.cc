// What an operator counts on, on seeded random problems: small plans, no harm from more ranks,
// little movement, and files that every command reads.

#include <algorithm>
#include <cmath>

#include <gtest/gtest.h>

#include "shardwright/core/plan_check.h"
#include "shardwright/core/random.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/planner/planner.h"
#include "shardwright/planner/report/plan_diff.h"
#include "shardwright/planner/review.h"
#include "shardwright/tests/planner/mentions_all.h"
#include "shardwright/tests/planner/problems.h"
#include "shardwright/tests/support/errors.h"

namespace shardwright {
namespace {

constexpr double kEffort = 0.2;
constexpr double kRounding = 1 + 1e-9;

// Tens of tables of real sizes, on GPUs with 1.3 to 5 times the memory that they need.
TestProblem realistic_problem(uint64_t seed, Serving serving) {
  Random random(seed);
  std::vector<TableConfig> tables(random.between(20, 60));
  double bytes = 0;
  for (size_t t = 0; t < tables.size(); ++t) {
    tables[t] = {.name = "t" + std::to_string(t),
                 .num_embeddings = std::llround(std::pow(10, 3 + 4 * random.unit())),
                 .embedding_dim = int64_t{32} << random.between(0, 2),
                 .pooling_factors = {std::pow(10, 2 * random.unit())}};
    bytes += static_cast<double>(tables[t].num_embeddings * (tables[t].embedding_dim + 16)) + 2e7;
  }
  const auto ranks = static_cast<int>(random.between(2, 8));
  return {model_of(std::move(tables), int64_t{64} << random.between(0, 5)),
          complete_topology(
              {.world_size = ranks,
               .compute_device = DeviceType::kCuda,
               .serving = serving,
               .memory_bytes = {std::llround(bytes / ranks * (1.3 + 3.7 * random.unit()))}}),
          {.effort = kEffort}};
}

TestProblem on_ranks(TestProblem problem, int world_size, int local_world_size = 0) {
  problem.topology.world_size = world_size;
  problem.topology.local_world_size = local_world_size;
  problem.topology = complete_topology(problem.topology);
  return problem;
}

PlanResult planned(const TestProblem& problem) {
  return plan_model(problem.model, problem.topology, problem.options);
}

double score_of(const PlanResult& result) { return result.plan.value().estimate->score_ms; }

double bytes_of(const PlanResult& result) {
  double bytes = 0;
  for (const RankEstimate& rank : result.plan->estimate->ranks)
    bytes += static_cast<double>(rank.bytes);
  return bytes;
}

double moved_share(const PlanResult& result) {
  const auto moved = static_cast<double>(result.movement.value().bytes);
  return moved / (moved + static_cast<double>(result.movement->kept_bytes));
}

size_t shards_of(const PlanResult& result) {
  size_t shards = 0;
  for (const TableSharding& table : result.plan->tables) shards += table.shards.size();
  return shards;
}

TEST(Tolerance, IsKeptAndBuysASmallerPlanWithAnHonestGap) {
  int smaller = 0;
  for (int seed = 0; seed < 16; ++seed) {
    SCOPED_TRACE(seed);
    TestProblem problem = realistic_problem(seed, static_cast<Serving>(seed % 4));
    const PlanResult frugal = planned(problem);
    problem.options.tolerance = 0;
    const PlanResult best = planned(problem);
    EXPECT_LE(score_of(frugal), score_of(best) * (1 + kDefaultTolerance) * kRounding);
    EXPECT_LE(frugal.plan->estimate->lower_bound_ms, score_of(best) * kRounding);
    EXPECT_TRUE(bytes_of(frugal) <= bytes_of(best) || shards_of(frugal) < shards_of(best));
    smaller += bytes_of(frugal) < bytes_of(best) ? 1 : 0;
  }
  EXPECT_GE(smaller, 8);
}

TEST(Tolerance, HoldsUnderAnyConstraints) {
  for (int seed = 0; seed < 400; ++seed) {
    TestProblem problem = random_problem(seed, 40);
    problem.options.tolerance = 0;
    const PlanResult best = planned(problem);
    if (!best.plan) continue;
    problem.options.tolerance = 0.2;
    EXPECT_LE(score_of(planned(problem)), score_of(best) * 1.2 * kRounding) << seed;
  }
}

TEST(Tolerance, TheMlperfModelIsNotCopiedForAFewPercent) {
  const Model model = read_config("configs/mlperf_dlrm_v2.json").model;
  Topology topology = complete_topology(
      {.world_size = 8, .compute_device = DeviceType::kCuda, .memory_bytes = {int64_t{16} << 30}});
  const PlanResult result = plan_model(model, topology);
  const PlanResult alone =
      plan_model(model, complete_topology({.compute_device = DeviceType::kCuda}));
  EXPECT_LE(bytes_of(result), 1.25 * bytes_of(alone));
  EXPECT_GT(bytes_of(plan_model(model, topology, {.tolerance = 0})), 2 * bytes_of(alone));
  EXPECT_TRUE(mentions_all(refusal([&] { plan_model(model, topology, {.tolerance = 2}); }),
                           {"tolerance is 2"}));
}

TEST(IdleRanks, MoreRanksNeverScoreMuchWorse) {
  for (int seed = 0; seed < 12; ++seed) {
    TestProblem problem =
        realistic_problem(seed, seed % 2 == 0 ? Serving::kLocal : Serving::kFrontEnd);
    if (seed % 3 == 0) problem.topology.compute_device = DeviceType::kCpu;
    if (seed % 4 < 2) problem.topology.memory_bytes.clear();
    problem.options.tolerance = 0;
    double least_ms = std::numeric_limits<double>::infinity();
    for (const int ranks : {1, 2, 3, 4, 6, 9, 16}) {
      if (ranks < problem.topology.world_size && !problem.topology.memory_bytes.empty()) continue;
      const double score_ms = score_of(planned(on_ranks(problem, ranks, 4)));
      EXPECT_LE(score_ms, 1.02 * least_ms) << "seed " << seed << " on " << ranks;
      least_ms = std::min(least_ms, score_ms);
    }
  }
}

TEST(IdleRanks, TheCountWorthUsingDoesAsWell) {
  const auto worth_using = [](const TestProblem& problem) {
    return count_ranks_worth_using(problem.model, problem.topology, problem.options,
                                   planned(problem));
  };
  TestProblem criteo{read_config("configs/criteo_kaggle.json").model,
                     {.compute_device = DeviceType::kCuda}};
  EXPECT_EQ(worth_using(on_ranks(criteo, 8)), 1);
  EXPECT_EQ(score_of(planned(on_ranks(criteo, 8))), score_of(planned(on_ranks(criteo, 1))));
  criteo.model.batch_size = 1 << 20;
  EXPECT_EQ(worth_using(on_ranks(criteo, 4)), 4);
  criteo.topology.serving = Serving::kPerRank;
  EXPECT_EQ(worth_using(on_ranks(criteo, 4)), std::nullopt);
  const Model large = model_of({sized_table("a", 150), sized_table("b", 100)});
  EXPECT_EQ(worth_using({large, cpu_ranks(16, 100)}), 3);
}

TEST(Previous, SmallChangesMoveFewBytesAndLoseLittle) {
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    TestProblem problem = realistic_problem(seed, static_cast<Serving>(seed % 4));
    const ShardingPlan old = *planned(problem).plan;
    const auto replanned = [&](TestProblem changed) {
      const double fresh_ms = score_of(planned(changed));
      changed.options.previous = old;
      PlanResult result = planned(changed);
      EXPECT_LE(score_of(result), 1.03 * fresh_ms);
      return result;
    };
    EXPECT_EQ(replanned(problem).plan->tables, old.tables);

    const int ranks = problem.topology.world_size;
    const PlanResult grown = replanned(on_ranks(problem, ranks + 1));
    // Replicas are copied to the new rank as well.
    EXPECT_LE(moved_share(grown), 1.5 / (ranks + 1));

    TableConfig& busiest =
        *std::ranges::max_element(problem.model.modules[0].tables, {},
                                  [](const TableConfig& t) { return t.pooling_factors[0]; });
    busiest.pooling_factors[0] *= 1.05;
    EXPECT_LE(moved_share(replanned(problem)), 0.05);
  }
}

TEST(Previous, TheBytesMovedAreThoseThatExplainShows) {
  TestProblem problem = realistic_problem(3, Serving::kPerRank);
  const ShardingPlan old = *planned(problem).plan;
  const auto breakdown = [](const TestProblem& of, const ShardingPlan& plan) {
    return break_down(of.model, of.topology, place_plan(of.model, of.topology, plan), {});
  };
  TestProblem grown = on_ranks(problem, 2 * problem.topology.world_size);
  grown.topology.memory_bytes[0] *= 2;
  grown.options.previous = old;
  const PlanResult result = planned(grown);
  EXPECT_GT(result.movement->bytes, 0);
  EXPECT_EQ(result.movement->bytes,
            diff_plans(breakdown(problem, old), breakdown(grown, *result.plan)).loaded_bytes);
}

// The old plan is of another random problem, whose tables share only their names.
TEST(Previous, AnyEarlierPlanGivesAValidOne) {
  int plans = 0;
  for (int seed = 0; seed < 600; ++seed) {
    TestProblem problem = random_problem(seed, 40);
    const PlanResult fresh = planned(problem);
    problem.options.previous = planned(random_problem(seed + 1000, 40)).plan;
    if (!fresh.plan || !problem.options.previous) continue;
    EXPECT_LE(score_of(planned(problem)), 1.03 * score_of(fresh)) << seed;
    ++plans;
  }
  EXPECT_GT(plans, 200);
}

TEST(Previous, TablesMayComeGoAndGrowAndRanksMayGo) {
  TestProblem problem{model_of({sized_table("a", 60), sized_table("b", 60), sized_table("c", 60),
                                sized_table("gone", 30)}),
                      cpu_ranks(4, 100)};
  problem.options.previous = ShardingPlan{{{.table = "a", .ranks = {2}},
                                           {.table = "b", .ranks = {0}},
                                           {.table = "c", .ranks = {3}},
                                           {.table = "gone", .ranks = {1}}}};
  problem.options.previous =
      to_plan(problem.model, problem.topology,
              place_plan(problem.model, problem.topology, *problem.options.previous));
  problem.model = model_of(
      {sized_table("a", 80), sized_table("b", 60), sized_table("c", 60), sized_table("new", 20)});
  problem.topology = cpu_ranks(3, 100);
  const PlanResult result = planned(problem);
  EXPECT_EQ(result.plan->tables[0].ranks, std::vector{2});
  EXPECT_EQ(result.plan->tables[1].ranks, std::vector{0});
  EXPECT_EQ(result.movement->bytes, (20 + 60) * kMegabyte);
  EXPECT_EQ(result.movement->tables, 2);

  problem.options.previous->tables[0].shards[0].row_offset = 5;
  EXPECT_TRUE(mentions_all(refusal([&] { planned(problem); }), {"the previous plan is invalid"}));
  problem.options.previous = ShardingPlan{{{.table = "other", .ranks = {0}}}};
  EXPECT_TRUE(mentions_all(refusal([&] { planned(problem); }), {"none of the model's tables"}));
}

// One table has many ids, and the other as much time in outputs.
TEST(Prediction, RanksWaitForEachOtherBetweenPhases) {
  std::vector<TableConfig> tables;
  for (const char* name : {"a", "b"}) {
    tables.push_back({.name = std::string("ids_") + name,
                      .num_embeddings = 1000,
                      .embedding_dim = 8,
                      .pooling_factors = {50},
                      .constraints = only(ShardingType::kTableWise)});
    tables.push_back({.name = std::string("wide_") + name,
                      .num_embeddings = 1000,
                      .embedding_dim = 256,
                      .constraints = only(ShardingType::kTableWise)});
  }
  const Model model = model_of(tables);
  const Topology topology = complete_topology({.world_size = 2, .serving = Serving::kPerRank});
  const auto estimate = [&](std::vector<int> ranks) {
    ShardingPlan plan;
    for (size_t t = 0; t < tables.size(); ++t)
      plan.tables.push_back({.table = tables[t].name, .ranks = {ranks[t]}});
    return review_plan(model, topology, plan, {}).estimate;
  };
  const PlanEstimate even = estimate({0, 0, 1, 1});
  const PlanEstimate uneven = estimate({0, 1, 0, 1});
  EXPECT_GT(uneven.predicted_ms - uneven.score_ms,
            even.predicted_ms - even.score_ms + 0.1 * even.score_ms);
  EXPECT_NEAR(plan_model(model, topology, {.tolerance = 0.5}).plan->estimate->predicted_ms,
              even.predicted_ms, 1e-9);
}

TEST(Hosts, TheirLinksArePricedWithoutAStatedServing) {
  const Model model = model_of({sized_table("a", 90), sized_table("b", 90), sized_table("c", 90)});
  for (const DeviceType device : {DeviceType::kCpu, DeviceType::kCuda}) {
    Topology topology = complete_topology({.world_size = 4,
                                           .local_world_size = 2,
                                           .compute_device = device,
                                           .memory_bytes = {100 * kMegabyte},
                                           .costs = {.inter_host_message_us = 50'000}});
    const PlanResult apart = plan_model(model, topology);
    EXPECT_GE(score_of(apart), 50);
    EXPECT_TRUE(mentions_all(apart.warnings.at(0), {"2 hosts", "serving"}));
    topology.memory_bytes = {200 * kMegabyte};
    EXPECT_LT(score_of(plan_model(model, topology)), 1);
  }
}

TEST(PlanFiles, RecordWhatTheyWereScoredOn) {
  for (int seed = 0; seed < 300; ++seed) {
    TestProblem problem = random_problem(seed, 40);
    problem.options.cost_model = CostModelKind::kInference;
    const PlanResult result = planned(problem);
    if (!result.plan) continue;
    const ShardingPlan read =
        parse_plan(parse_json(format_plan(*result.plan, problem.topology), "plan"));
    std::string text = format_config(problem.model);
    const size_t stated = text.find("\"batch_size\"");
    const Config config = parse_config(
        parse_json(text.erase(stated, text.find(',', stated) + 1 - stated), "config"), read);
    const PlanReview review =
        review_plan(config.model, topology_for_plan(config.topology, read), read, {});
    EXPECT_EQ(review.violations, std::vector<std::string>()) << seed;
    EXPECT_EQ(review.estimate.ranks, result.plan->estimate->ranks) << seed;
  }
}

std::vector<TableConfig> many_tables(int count, const Constraints& constraints = {}) {
  std::vector<TableConfig> tables(
      count, {.num_embeddings = 1001, .embedding_dim = 16, .constraints = constraints});
  for (int t = 0; t < count; ++t) tables[t].name = std::to_string(t);
  return tables;
}

TEST(PlanFiles, ALargePlanIsSmallAndReadsBackTheSame) {
  for (const ShardingType type : {ShardingType::kReplicated, ShardingType::kRowWise}) {
    const Model model = model_of(many_tables(140, only(type)));
    const Topology topology = cpu_ranks(1024);
    const ShardingPlan plan =
        *plan_model(model, topology, {.torchrec_compatible = type == ShardingType::kRowWise}).plan;
    const std::string text = format_plan(plan, topology);
    EXPECT_LT(text.size(), 1'000'000);
    EXPECT_TRUE(place_plan(model, topology, parse_plan(parse_json(text, "plan"))) ==
                place_plan(model, topology, plan));
  }
}

TEST(Limits, AreNamedBeforeTheSearch) {
  EXPECT_TRUE(mentions_all(refusal([&] {
                             plan_model(model_of(many_tables(300, only(ShardingType::kReplicated))),
                                        cpu_ranks(65'536));
                           }),
                           {"16777216"}));
}

TEST(Limits, ACapOnReplicasIsReported) {
  std::vector<TableConfig> tables = many_tables(3000);
  const PlanResult result = plan_model(
      model_of(tables), complete_topology({.world_size = 128, .serving = Serving::kPerRank}),
      {.effort = 0.05});
  EXPECT_TRUE(mentions_all(result.warnings.at(0), {"131072", "costs at most"}));
}

}  // namespace
}  // namespace shardwright
