#include "shardwright/planner/planner.h"

#include <algorithm>
#include <set>

#include <gtest/gtest.h>

#include "shardwright/core/footprint.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/core/random.h"
#include "shardwright/planner/review.h"
#include "shardwright/tests/planner/mentions_all.h"
#include "shardwright/tests/planner/problems.h"
#include "shardwright/tests/support/errors.h"

namespace shardwright {
namespace {

using enum ShardingType;

const PlannerOptions kTorchRecCosts = {.cost_model = CostModelKind::kTorchRec};

// Throws unless there is a plan and the validator passes it.
ShardingPlan must_plan(const Model& model, const Topology& topology,
                       const PlannerOptions& options = {}) {
  const PlanResult result = plan_model(model, topology, options);
  if (!result.plan) fail(ErrorKind::kNoPlan, "{}", describe_no_plan(result));
  place_plan(model, topology, *result.plan);
  return *result.plan;
}

std::vector<TableConfig> mixed_tables(int count) {
  Random random(count);
  std::vector<TableConfig> tables;
  tables.reserve(count);
  for (int t = 0; t < count; ++t) {
    tables.push_back({.name = std::to_string(t),
                      .num_embeddings = random.between(1, int64_t{10} << random.between(0, 20)),
                      .embedding_dim = int64_t{8} << random.between(0, 5),
                      .pooling_factors = {static_cast<double>(random.between(1, 60))}});
  }
  return tables;
}

Topology with_spare_memory(const Model& model, Topology topology, double spare) {
  double bytes = 0;
  for (const TableConfig& table : model.modules[0].tables) {
    const Block whole{.rows = table.rows(), .columns = table.embedding_dim};
    bytes += static_cast<double>(
        shard_footprint(table, kTableWise, {whole}, topology, model.batch_size).total_bytes());
  }
  topology.memory_bytes.assign(1, static_cast<int64_t>(bytes * (1 + spare) / topology.world_size));
  return topology;
}

TableConfig hot_table(std::string name, int64_t dim, Constraints constraints = {}) {
  return {.name = std::move(name),
          .num_embeddings = 1'000'000,
          .embedding_dim = dim,
          .pooling_factors = {200},
          .constraints = std::move(constraints)};
}

TEST(Planner, FindsThePackingThatGreedyMisses) {
  std::vector<TableConfig> tables;
  for (const int64_t size : {30, 30, 20, 20, 20}) {
    tables.push_back(sized_table(std::to_string(tables.size()), size, only(kTableWise)));
  }
  const Model model = model_of(tables);
  const ShardingPlan plan = must_plan(model, cpu_ranks(2, 60));
  EXPECT_EQ(plan.tables[0].ranks, plan.tables[1].ranks);
  for (int64_t megabytes = 55; megabytes <= 125; ++megabytes) {
    EXPECT_EQ(plan_model(model, cpu_ranks(2, megabytes)).verdict,
              megabytes < 60 ? Verdict::kImpossible : Verdict::kPlanned)
        << megabytes;
  }
}

TEST(Planner, ChecksShardsAgainstWhatIsLeft) {
  const auto tables = [](int count) {
    std::vector<TableConfig> list;
    list.reserve(count);
    for (int t = 0; t < count; ++t)
      list.push_back(sized_table(std::to_string(t), 80, only(kRowWise)));
    return model_of(list);
  };
  EXPECT_EQ(plan_model(tables(2), cpu_ranks(2, 100)).verdict, Verdict::kPlanned);
  EXPECT_EQ(plan_model(tables(3), cpu_ranks(2, 100)).diagnosis.shortfall_bytes, 40 * kMegabyte);
}

TEST(Planner, TakesTheReservedShareFromTheWholeDevice) {
  Topology topology = cpu_ranks(1, 1000);
  topology.reserve_fraction = 0.1;
  topology.reserve_bytes = 200 * kMegabyte;
  EXPECT_EQ(plan_model(model_of({sized_table("t", 700)}), topology).verdict, Verdict::kPlanned);
  EXPECT_EQ(plan_model(model_of({sized_table("t", 701)}), topology).diagnosis.shortfall_bytes,
            kMegabyte);
}

TEST(Planner, BudgetsForPaddingAndBuffers) {
  const Model model = model_of({{.name = "t",
                                 .num_embeddings = 1'000'000,
                                 .embedding_dim = 8,
                                 .data_type = DataType::kInt4,
                                 .pooling_factors = {50}}},
                               4096);
  Topology topology = gpu_ranks(1);
  topology.serving = Serving::kLocal;
  // 16 bytes a row; and for two calls, twice 50 ids and an offset for each bag, and its output.
  const int64_t bytes = 16'000'000 + int64_t{2} * (8 + 4096 * (2 * 50 * 4 + 8 + 8 * 4));
  topology.memory_bytes.assign(1, bytes);
  EXPECT_EQ(must_plan(model, topology).estimate->ranks[0].bytes, bytes);
  topology.memory_bytes[0] -= 1;
  EXPECT_EQ(plan_model(model, topology).verdict, Verdict::kImpossible);
}

TEST(Planner, DoesNotCutForSpeedWhereRanksShareThreads) {
  const Model model = model_of(
      {hot_table("hot", 128), sized_table("a", 1), sized_table("b", 1), sized_table("c", 1)});
  const ShardingPlan plan = must_plan(model, cpu_ranks(4));
  std::set<int> used;
  double total_ms = 0;
  for (const TableSharding& table : plan.tables) {
    EXPECT_EQ(table.sharding_type, kTableWise);
    used.insert(table.ranks[0]);
  }
  for (const RankEstimate& rank : plan.estimate->ranks) total_ms += rank.time_ms;
  EXPECT_EQ(used.size(), 4);
  EXPECT_DOUBLE_EQ(plan.estimate->score_ms, total_ms);
  EXPECT_EQ(certified_gap(*plan.estimate), 0);
}

TEST(Planner, CutsColumnsUnevenlyToSuitUnequalRanks) {
  Topology topology = cpu_ranks(2);
  topology.memory_bytes = {96 * kMegabyte, 40 * kMegabyte};
  const ShardingPlan plan = must_plan(model_of({hot_table("t", 128, only(kColumnWise))}), topology);
  EXPECT_EQ(plan.tables[0].shards,
            (std::vector<Block>{{0, 0, 1'000'000, 92}, {0, 92, 1'000'000, 36}}));
}

TEST(Planner, KeepsToMinPartition) {
  const auto shards = [](std::optional<int64_t> least) {
    Constraints constraints = only(kColumnWise);
    constraints.min_partition = least;
    Topology topology = gpu_ranks(8);
    topology.serving = Serving::kSameBatch;
    int64_t narrowest = 128;
    const ShardingPlan plan = must_plan(model_of({hot_table("t", 128, constraints)}), topology);
    for (const Block& shard : plan.tables[0].shards) narrowest = std::min(narrowest, shard.columns);
    return narrowest;
  };
  EXPECT_EQ(shards(std::nullopt), 32);
  EXPECT_EQ(shards(64), 64);
  EXPECT_LT(shards(8), 32);
}

TEST(Planner, CutsVeryWideTablesInStepsAndSaysSo) {
  TableConfig table = hot_table("t", 65'521, only(kColumnWise));
  table.num_embeddings = 100;
  const Model model = model_of({table});
  EXPECT_EQ(must_plan(model, gpu_ranks(4)).tables[0].shards.size(), 4);
  EXPECT_TRUE(
      mentions_all(plan_model(model, gpu_ranks(4)).options_covered, {"in steps of up to 256"}));
}

TEST(Planner, SplitsRowsOverOnlyTheAllowedRanks) {
  Constraints one_host = only(kRowWise);
  one_host.ranks = {4, 5, 6, 7};
  const ShardingPlan plan =
      must_plan(model_of({sized_table("t", 390, one_host)}), cpu_ranks(8, 100));
  EXPECT_EQ(plan.tables[0].ranks, *one_host.ranks);
}

TEST(Planner, ReplicatesASmallHotTableWhenEveryRankHasABatch) {
  TableConfig table = hot_table("t", 16);
  table.num_embeddings = 100;
  const ShardingPlan plan = must_plan(model_of({table}), gpu_ranks(4));
  EXPECT_EQ(plan.tables[0].sharding_type, kReplicated);
  EXPECT_EQ(plan.tables[0].ranks, (std::vector{0, 1, 2, 3}));
}

TEST(Planner, ColocatesAGroupWithItsPinnedMember) {
  const Constraints group = {.colocate = "user"};
  const Model model =
      model_of({hot_table("a", 64, group), hot_table("b", 64), hot_table("c", 64, group)});
  const ShardingPlan plan =
      must_plan(model, gpu_ranks(4), {.pinned = ShardingPlan{{{.table = "c", .ranks = {2}}}}});
  EXPECT_EQ(plan.tables[0].ranks, std::vector{2});
  EXPECT_EQ(plan.tables[2].ranks, std::vector{2});
}

TEST(Planner, KeepsPinnedShardsAndPlansAroundThem) {
  const Model model =
      model_of({sized_table("pinned", 100), sized_table("free", 80, only(kTableWise))});
  const TableSharding pin = {
      "ebc", "pinned", kRowWise, {2, 0}, {{0, 0, 1'000'000, 60}, {1'000'000, 0, 562'500, 60}}};
  const ShardingPlan plan = must_plan(model, cpu_ranks(3, 100), {.pinned = ShardingPlan{{pin}, 8}});
  EXPECT_EQ(plan.tables[0], pin);
  EXPECT_EQ(plan.tables[1].ranks, std::vector{1});
}

TEST(Planner, RefusesBadOptions) {
  const Model model = model_of({sized_table("movie", 1)});
  const auto refused = [&](const PlannerOptions& options) {
    return refusal([&] { plan_model(model, cpu_ranks(2), options); });
  };
  EXPECT_TRUE(mentions_all(refused({.effort = 0}), {"effort is 0"}));
  EXPECT_TRUE(mentions_all(refused({.pinned = ShardingPlan{{{.table = "movi", .ranks = {0}}}}}),
                           {"'movi'", "'movie'"}));
  EXPECT_TRUE(mentions_all(refused({.pinned = ShardingPlan{{{.table = "movie", .ranks = {2}}}}}),
                           {"'movie'", "rank 2"}));
  EXPECT_TRUE(mentions_all(refused({.torchrec_compatible = true,
                                    .pinned = ShardingPlan{{{"ebc", "movie", kReplicated}}}}),
                           {"'movie'", "does not replicate"}));
}

TEST(Planner, ProposesOnlyWhatTorchRecCanExecute) {
  std::vector<TableConfig> tables = {hot_table("int8", 66), hot_table("int4", 200),
                                     hot_table("mean", 16), hot_table("fp16", 128),
                                     hot_table("narrow", 8)};
  tables[1].data_type = DataType::kInt4;
  tables[2].pooling = Pooling::kMean;
  tables[3].data_type = DataType::kFp16;
  tables[3].pooling_factors = {1};
  const ShardingPlan plan =
      must_plan(model_of(tables), gpu_ranks(8), {.torchrec_compatible = true});
  EXPECT_EQ(plan.tables[2].sharding_type, kTableWise);
  EXPECT_EQ(plan.tables[3].sharding_type, kTableWise);
  EXPECT_GT(plan.tables[1].shards.size(), 1);
  for (size_t t = 0; t < tables.size(); ++t) {
    const TableSharding& entry = plan.tables[t];
    EXPECT_NE(entry.sharding_type, kReplicated);
    if (entry.sharding_type == kRowWise) {
      EXPECT_EQ(entry.ranks, (std::vector{0, 1, 2, 3, 4, 5, 6, 7}));
    }
    for (const Block& shard : entry.shards)
      EXPECT_EQ(code_bytes(tables[t].type(), shard.columns) % 2, 0);
  }
}

TEST(Planner, TorchRecsCountWarnsWhenTheRealBytesWouldNotFit) {
  const Model model = model_of({{.name = "t", .num_embeddings = 1'000'000, .embedding_dim = 16}});
  Topology topology = gpu_ranks(1);
  topology.memory_bytes.assign(
      1, 25 * kMegabyte);  // A row takes 20 bytes by that count, and 32 in fact.
  const PlanResult result = plan_model(model, topology, kTorchRecCosts);
  ASSERT_TRUE(result.plan);
  EXPECT_EQ(result.plan->estimate->ranks[0].bytes, 20 * kMegabyte);
  ASSERT_EQ(result.warnings.size(), 1);
  EXPECT_TRUE(mentions_all(result.warnings[0], {"real bytes", "rank 0"}));
  EXPECT_EQ(review_plan(model, topology, *result.plan, {}).violations.size(), 1);
  topology.memory_bytes[0] = 40 * kMegabyte;
  EXPECT_TRUE(plan_model(model, topology, kTorchRecCosts).warnings.empty());
}

TEST(Review, ListsWhatTorchRecCannotExecute) {
  const Model model = model_of({hot_table("odd", 66), hot_table("rows", 8), hot_table("copy", 8)});
  const ShardingPlan plan = {{{"ebc", "odd", kColumnWise, {0, 1}},
                              {"ebc", "rows", kRowWise, {1, 0}},
                              {"ebc", "copy", kReplicated}}};
  EXPECT_TRUE(review_plan(model, gpu_ranks(2), plan, {}).violations.empty());
  const std::vector<std::string> violations =
      review_plan(model, gpu_ranks(2), plan, kTorchRecCosts).violations;
  ASSERT_EQ(violations.size(), 3);
  EXPECT_TRUE(mentions_all(violations[0], {"'odd'", "33 columns"}));
  EXPECT_TRUE(mentions_all(violations[1], {"'rows'", "order of the ranks"}));
  EXPECT_TRUE(mentions_all(violations[2], {"'copy'", "replicate"}));
}

TEST(Planner, TheOrderOfAllowedTypesAndRanksDoesNotMatter) {
  const auto plan_with = [](int seed) {
    Random random(seed);
    std::vector<TableConfig> tables;
    for (int t = 0; t < 12; ++t) {
      Constraints constraints = {std::vector{kTableWise, kColumnWise, kRowWise},
                                 std::vector{0, 1, 2, 4, 5}};
      std::swap((*constraints.sharding_types)[0],
                (*constraints.sharding_types)[random.between(0, 2)]);
      std::swap((*constraints.ranks)[0], (*constraints.ranks)[random.between(0, 4)]);
      tables.push_back(hot_table(std::to_string(t), 128, constraints));
    }
    return must_plan(model_of(tables), gpu_ranks(6), {.effort = 0.1});
  };
  const ShardingPlan first = plan_with(0);
  for (int seed = 1; seed < 5; ++seed) EXPECT_EQ(plan_with(seed), first);
}

TEST(Planner, PlansLargeModelsCloseToTheBound) {
  for (const auto& [tables, world_size] : {std::pair{600, 8}, {1000, 3}, {5384, 1024}}) {
    const Model model = model_of(mixed_tables(tables));
    Topology topology = gpu_ranks(world_size);
    topology.serving = Serving::kLocal;
    const ShardingPlan plan =
        must_plan(model, with_spare_memory(model, topology, 0.2), {.tolerance = 0});
    EXPECT_LT(certified_gap(*plan.estimate), 0.04) << tables;
  }
}

TEST(Planner, FallsBackOnEvenRowsWhenTorchRecsOptionsPackBadly) {
  const Model model = model_of(mixed_tables(300));
  Topology topology = gpu_ranks(512);
  topology.serving = Serving::kLocal;
  EXPECT_TRUE(plan_model(model, with_spare_memory(model, topology, 0.02), kTorchRecCosts).plan);
}

TEST(Planner, MoreEffortBuysABetterPlan) {
  const Model model = model_of(mixed_tables(80));
  const Topology topology = with_spare_memory(model, gpu_ranks(16), 0.15);
  EXPECT_LT(must_plan(model, topology, {.effort = 2}).estimate->score_ms,
            must_plan(model, topology, {.effort = 0.01}).estimate->score_ms);
}

TEST(Planner, CountsInSixtyFourBits) {
  const Model model =
      model_of({{.name = "users", .num_embeddings = 5'000'000'000, .embedding_dim = 4}});
  const ShardingPlan plan = must_plan(model, cpu_ranks(4, 10'000));
  EXPECT_EQ(plan.tables[0].shards.back(), (Block{3'750'000'000, 0, 1'250'000'000, 4}));
}

}  // namespace
}  // namespace shardwright
