// When nothing fits: the cause, the remedies, and the fewest ranks that would do.

#include <algorithm>

#include <gtest/gtest.h>

#include "shardwright/planner/planner.h"
#include "shardwright/tests/planner/mentions_all.h"
#include "shardwright/tests/planner/problems.h"

namespace shardwright {
namespace {

using enum ShardingType;

std::optional<Remedy> remedy_of(const PlanResult& result, RemedyKind kind) {
  const auto found = std::ranges::find(result.diagnosis.remedies, kind, &Remedy::kind);
  return found == result.diagnosis.remedies.end() ? std::nullopt : std::optional(*found);
}

Model whole_tables(int count, int64_t megabytes) {
  std::vector<TableConfig> tables;
  tables.reserve(count);
  for (int t = 0; t < count; ++t)
    tables.push_back(sized_table(std::to_string(t), megabytes, only(kTableWise)));
  return model_of(tables);
}

TEST(NoPlan, NamesTheTableThatIsTooLarge) {
  Model model = model_of(
      {sized_table("small", 10, only(kTableWise)), sized_table("big", 150, only(kTableWise))});
  const PlanResult result = plan_model(model, cpu_ranks(2, 100));
  EXPECT_EQ(result.verdict, Verdict::kImpossible);
  EXPECT_FALSE(result.plan);
  EXPECT_EQ(result.diagnosis.shortfall_bytes, 50 * kMegabyte);
  EXPECT_TRUE(mentions_all(
      describe_no_plan(result),
      {"proved impossible", "table 'big'", "150000000 bytes", "100000000 bytes",
       "sharding_types is [table_wise]", "--memory 150000000",
       "row_wise allowed (sharding_types) for table 'big'", "INT4 (data_type) for table 'big'"}));
  EXPECT_FALSE(remedy_of(result, RemedyKind::kWorldSize));
  model.modules[0].tables[1].constraints.sharding_types->push_back(kRowWise);
  EXPECT_EQ(plan_model(model, cpu_ranks(2, 100)).verdict, Verdict::kPlanned);
}

TEST(NoPlan, IsTheSameUnderEveryReservePolicy) {
  const Model model =
      model_of({sized_table("big", 150, only(kTableWise)), sized_table("small", 10)});
  for (const double fraction : {0.0, 0.15, 0.999}) {
    for (const int64_t megabytes : {0, 20, 500}) {
      Topology topology = cpu_ranks(2, 100);
      topology.reserve_fraction = fraction;
      topology.reserve_bytes = megabytes * kMegabyte;
      const PlanResult result = plan_model(model, topology);
      EXPECT_EQ(result.verdict, Verdict::kImpossible);
      EXPECT_TRUE(mentions_all(result.diagnosis.cause, {"'big'"}));
      EXPECT_EQ(result.diagnosis.shortfall_bytes, 150 * kMegabyte - topology.capacity_bytes(0));
      topology.memory_bytes[0] += remedy_of(result, RemedyKind::kMemory).value().amount;
      EXPECT_EQ(plan_model(model, topology).verdict, Verdict::kPlanned);
    }
  }
}

TEST(NoPlan, NamesTheConstraintThatLeavesNoOption) {
  const auto verdict_on = [](const Constraints& constraints, const PlannerOptions& options = {}) {
    const TableConfig odd_one = {
        .name = "second", .num_embeddings = 10, .embedding_dim = 8, .constraints = constraints};
    const PlanResult result =
        plan_model(model_of({sized_table("first", 1), odd_one, sized_table("third", 1)}),
                   cpu_ranks(2), options);
    EXPECT_EQ(result.verdict, Verdict::kImpossible);
    EXPECT_EQ(result.diagnosis.shortfall_bytes, 0);
    return describe_no_plan(result);
  };
  EXPECT_TRUE(mentions_all(
      verdict_on({std::vector{kColumnWise}, std::nullopt, 16}),
      {"'second'", "8 columns", "min_partition is 16", "table_wise allowed", "min_partition 4"}));
  EXPECT_TRUE(mentions_all(verdict_on({std::vector<ShardingType>{}}),
                           {"'second'", "sharding_types is empty"}));
  EXPECT_TRUE(mentions_all(verdict_on({.ranks = std::vector{5}}),
                           {"'second'", "ranks is [5]", "--world-size 6", "no constraint ranks"}));
  EXPECT_TRUE(mentions_all(verdict_on(only(kReplicated), {.torchrec_compatible = true}),
                           {"'second'", "does not replicate", "leave out --torchrec-compatible"}));
}

TEST(NoPlan, NamesTheGroupOrTheRanksThatAreCrowded) {
  const auto described = [](const Constraints& a, const Constraints& b) {
    return describe_no_plan(plan_model(model_of({sized_table("a", 60, a), sized_table("b", 70, b)}),
                                       cpu_ranks(4, 100)));
  };
  EXPECT_TRUE(mentions_all(described({.colocate = "g"}, {.colocate = "g"}),
                           {"colocate group 'g'", "30000000 bytes", "no constraint colocate"}));
  EXPECT_TRUE(mentions_all(described({.ranks = std::vector{1}}, {.ranks = std::vector{1}}),
                           {"confines to [1]", "30000000 bytes", "'b'"}));
  EXPECT_TRUE(mentions_all(described({.ranks = std::vector{0}, .colocate = "g"},
                                     {.ranks = std::vector{1}, .colocate = "g"}),
                           {"colocate group 'g'", "has no rank"}));
}

TEST(NoPlan, BlamesPinsThatOverfillARank) {
  const PlannerOptions options = {
      .pinned = ShardingPlan{{{.table = "0", .ranks = {1}}, {.table = "1", .ranks = {1}}}}};
  const PlanResult result = plan_model(whole_tables(2, 60), cpu_ranks(2, 100), options);
  EXPECT_EQ(result.diagnosis.shortfall_bytes, 20 * kMegabyte);
  EXPECT_TRUE(mentions_all(describe_no_plan(result), {"pinned to rank 1", "leave out --pin"}));
}

// Too many for the exhaustive search, and their bytes alone would fit.
TEST(NoPlan, ProvesThatTablesOverHalfARankCannotShareOne) {
  const PlanResult result = plan_model(whole_tables(41, 51), cpu_ranks(40, 100));
  EXPECT_EQ(result.verdict, Verdict::kImpossible);
  EXPECT_EQ(remedy_of(result, RemedyKind::kWorldSize).value().amount, 41);
  EXPECT_GE(result.diagnosis.shortfall_bytes, 2 * kMegabyte);
  EXPECT_LE(result.diagnosis.shortfall_bytes, 2.1 * kMegabyte);
}

TEST(NoPlan, SaysWhenItHasNoProof) {
  std::vector<TableConfig> tables;
  for (const int64_t size : {30, 30, 20, 20, 20})
    tables.push_back(sized_table(std::to_string(tables.size()), size, only(kTableWise)));
  const PlanResult result = plan_model(model_of(tables), cpu_ranks(2, 60), {.effort = 1e-9});
  EXPECT_EQ(result.verdict, Verdict::kNotFound);
  EXPECT_TRUE(
      mentions_all(describe_no_plan(result), {"none found, not proved impossible", "--effort"}));
}

TEST(NoPlan, EveryRemedyGivesAPlan) {
  int checked = 0;
  for (int seed = 0; seed < 300; ++seed) {
    const TestProblem problem = random_problem(seed, 8);
    for (const Remedy& remedy :
         plan_model(problem.model, problem.topology, problem.options).diagnosis.remedies) {
      TestProblem changed = problem;
      if (remedy.kind == RemedyKind::kMemory) {
        for (int64_t& bytes : changed.topology.memory_bytes) bytes += remedy.amount;
      } else if (remedy.kind == RemedyKind::kWorldSize) {
        changed.topology.world_size = static_cast<int>(remedy.amount);
      } else if (remedy.kind == RemedyKind::kInt4) {
        for (const size_t t : remedy.tables)
          changed.model.modules[0].tables[t].data_type = DataType::kInt4;
      } else if (remedy.kind == RemedyKind::kShardingType) {
        const ShardingType type =
            parse_enum<ShardingType>(remedy.text.substr(0, remedy.text.find(' '))).value();
        for (const size_t t : remedy.tables)
          changed.model.modules[0].tables[t].constraints.sharding_types->push_back(type);
      } else {
        continue;
      }
      ++checked;
      EXPECT_TRUE(plan_model(changed.model, changed.topology, changed.options).plan)
          << "seed " << seed << ": " << remedy.text;
    }
  }
  EXPECT_GT(checked, 100);
}

TEST(FewestRanks, ProvesItsMinimum) {
  const auto fewest = [](const Model& model, std::vector<int64_t> megabytes) {
    for (int64_t& size : megabytes) size *= kMegabyte;
    const FewestRanks found = plan_on_fewest_ranks(model, {.memory_bytes = megabytes});
    EXPECT_EQ(found.result.plan.value().world_size, found.topology.world_size);
    EXPECT_EQ(found.proven_minimum, found.topology.world_size);
    return found.topology.world_size;
  };
  EXPECT_EQ(fewest(whole_tables(5, 60), {}), 1);
  EXPECT_EQ(fewest(whole_tables(5, 60), {100}), 5);
  EXPECT_EQ(fewest(whole_tables(100, 34), {100}), 50);
  EXPECT_EQ(fewest(whole_tables(5, 60), {130, 50, 200, 500}), 3);
  EXPECT_EQ(fewest(model_of({sized_table("t", 100'001)}), {100}), 1001);
  EXPECT_EQ(fewest(model_of({sized_table("t", 1, {.ranks = std::vector{6}})}), {100}), 7);
}

TEST(FewestRanks, ExplainsWhenNoNumberOfRanksHelps) {
  const FewestRanks found =
      plan_on_fewest_ranks(whole_tables(1, 150), {.memory_bytes = {100 * kMegabyte}});
  EXPECT_FALSE(found.result.plan);
  EXPECT_EQ(found.result.diagnosis.shortfall_bytes, 50 * kMegabyte);
}

}  // namespace
}  // namespace shardwright
