// The validator, and the byte count that it checks with.

#include "shardwright/core/plan_check.h"

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "shardwright/core/footprint.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright {
namespace {

using enum ShardingType;

constexpr int64_t kMegabyte = 1'000'000;

Model model_of(std::vector<TableConfig> tables) {
  return complete_model({{{.tables = std::move(tables)}}});
}

// Rows of 64 bytes.
TableConfig table_of_megabytes(const std::string& name, int64_t megabytes) {
  return {name, megabytes * 15'625, 60};
}

// A line for each.
std::string violations(const Model& model, const ShardingPlan& plan,
                       const Topology& topology = {.world_size = 2}) {
  std::string text;
  for (const std::string& line :
       check_plan(model, topology_for_plan(topology, plan), plan).violations) {
    text += line + "\n";
  }
  return text;
}

std::string violations(const TableConfig& table, ShardingType type, std::vector<int> ranks,
                       std::vector<Block> shards = {}) {
  return violations(model_of({table}),
                    {{{"ebc", table.name, type, std::move(ranks), std::move(shards)}}});
}

TEST(EvenShards, CutRowsByCeilingAndColumnsWiderFirst) {
  const TableConfig table{"t", 5, 10};
  const std::vector ranks = {2, 0, 3, 1};
  EXPECT_TRUE(
      (even_shards(table, kRowWise, ranks) ==
       std::vector<Shard>{
           {{0, 0, 2, 10}, 2}, {{2, 0, 2, 10}, 0}, {{4, 0, 1, 10}, 3}, {{5, 0, 0, 10}, 1}}));
  EXPECT_TRUE((even_shards(table, kColumnWise, ranks) ==
               std::vector<Shard>{
                   {{0, 0, 5, 3}, 2}, {{0, 3, 5, 3}, 0}, {{0, 6, 5, 2}, 3}, {{0, 8, 5, 2}, 1}}));
}

TEST(EvenShards, Have64BitOffsetsAndDivideThePrunedRows) {
  const std::vector ranks = {0, 1, 2, 3};
  TableConfig table{"t", 5'000'000'000, 4};
  EXPECT_EQ((int64_t{1} << 32) + 5 - even_shards(table, kRowWise, ranks)[3].row_offset,
            544'967'301);
  table.num_embeddings_post_pruning = 8;
  EXPECT_EQ(even_shards(table, kRowWise, ranks)[3].row_offset, 6);
}

TEST(PlanCheck, AcceptsEveryLegalShape) {
  const TableConfig t{"t", 8, 4};
  EXPECT_EQ(violations(t, kTableWise, {1}), "");
  EXPECT_EQ(violations(t, kReplicated, {}), "");
  EXPECT_EQ(violations(t, kReplicated, {1}), "");
  EXPECT_EQ(violations(t, kColumnWise, {1, 0, 1, 1}), "");
  EXPECT_EQ(violations(t, kColumnWise, {0, 1}, {{0, 1, 8, 3}, {0, 0, 8, 1}}), "");
  EXPECT_EQ(violations(t, kRowWise, {0, 1, 0}, {{7, 0, 1, 4}, {8, 0, 0, 4}, {0, 0, 7, 4}}), "");
}

TEST(PlanCheck, EachRuleOfGeometryHasItsMessage) {
  const struct {
    ShardingType type;
    std::vector<int> ranks;
    std::vector<Block> shards;
    const char* message;
  } cases[] = {
      {kTableWise, {}, {}, "ranks is empty; each shard needs a rank"},
      {kTableWise, {0, 1}, {}, "table_wise takes one rank, but ranks lists 2"},
      {kTableWise, {2}, {}, "rank 2 does not exist; with world_size 2, ranks are 0 to 1"},
      {kRowWise, {0, -1}, {}, "rank -1 does not exist; with world_size 2, ranks are 0 to 1"},
      {kReplicated, {1, 0, 1}, {}, "rank 1 holds two replicas"},
      {kReplicated, {1, 1, 1}, {}, "rank 1 holds two replicas"},
      {kRowWise, {0, 1}, {{0, 0, 8, 4}}, "1 shard but 2 ranks; shard i goes to ranks[i]"},
      {kRowWise,
       {0},
       {{-1, 0, 9, 4}},
       "shard 0 has offsets [-1, 0] and sizes [9, 4]; none may be negative"},
      {kColumnWise,
       {0, 0, 0, 1, 1},
       {},
       "shard 4 has no columns; the table has 4 to share among 5 shards"},
      {kRowWise, {0, 1}, {{0, 0, 5, 4}, {4, 0, 4, 4}}, "shards overlap at row 4"},
      {kRowWise, {0, 1}, {{0, 0, 8, 4}, {2, 0, 3, 4}}, "shards overlap at rows 2 to 4"},
      {kRowWise, {0, 1}, {{0, 0, 4, 4}, {5, 0, 3, 4}}, "no shard holds row 4"},
      {kRowWise, {0}, {{2, 0, 6, 4}}, "no shard holds rows 0 to 1"},
      {kRowWise, {0}, {{0, 0, 0, 4}}, "no shard holds rows 0 to 7"},
      {kRowWise, {0}, {{0, 0, 9, 4}}, "a shard reaches row 8, but the table has 8 rows"},
      {kRowWise,
       {0, 1},
       {{0, 0, 8, 4}, {INT64_MAX, 0, INT64_MAX, 4}},
       "a shard reaches row 9223372036854775806, but the table has 8 rows"},
      {kColumnWise, {0, 1}, {{0, 0, 8, 3}, {0, 2, 8, 2}}, "shards overlap at column 2"},
      {kColumnWise, {0}, {{0, 0, 8, 3}}, "no shard holds column 3"},
      {kColumnWise, {0}, {{0, 0, 8, 5}}, "a shard reaches column 4, but the table has 4 columns"},
      {kColumnWise,
       {0},
       {{0, 0, 7, 4}},
       "shard 0 has 7 rows from offset 0, but a column_wise shard must have all 8"},
      {kRowWise,
       {0},
       {{0, 1, 8, 4}},
       "shard 0 has 4 columns from offset 1, but a row_wise shard must have all 4"},
      {kTableWise,
       {0},
       {{0, 0, 8, 2}},
       "shard 0 has 2 columns from offset 0, but a table_wise shard must have all 4"},
      {kReplicated,
       {0, 1},
       {{0, 0, 8, 4}, {4, 0, 4, 4}},
       "shard 1 has 4 rows from offset 4, but a data_parallel shard must have all 8"},
  };
  for (const auto& [type, ranks, shards, message] : cases) {
    EXPECT_EQ(violations({"t", 8, 4}, type, ranks, shards),
              std::string("table 't' in 'ebc': ") + message + "\n");
  }
}

TEST(PlanCheck, AcceptsExactlyTheShardsThatCoverEachCellOnce) {
  constexpr int kRows = 3;
  constexpr int kColumns = 3;
  std::mt19937 random(1);
  const auto below = [&](int bound) { return static_cast<int64_t>(random() % bound); };
  int valid_plans = 0;
  for (int round = 0; round < 4000; ++round) {
    const bool by_rows = round % 2 == 0;
    std::vector<Block> shards(1 + below(3));
    int cover[8] = {};
    bool valid = true;
    for (Block& shard : shards) {
      const int64_t offset = below(4);
      const int64_t size = below(4);
      shard = by_rows ? Block{offset, 0, size, kColumns} : Block{0, offset, kRows, size};
      for (int64_t i = offset; i < offset + size; ++i) ++cover[i];
      valid &= by_rows || size > 0;
    }
    for (int i = 0; i < 8; ++i) valid &= cover[i] == (i < 3 ? 1 : 0);
    const std::string found = violations({"t", kRows, kColumns}, by_rows ? kRowWise : kColumnWise,
                                         std::vector<int>(shards.size()), shards);
    ASSERT_EQ(found.empty(), valid) << "round " << round << ": " << found;
    valid_plans += valid ? 1 : 0;
  }
  EXPECT_GT(valid_plans, 50);
}

TEST(PlanCheck, TorchRecsPaddedWidthMeansTheWholeRow) {
  const struct {
    DataType type;
    int64_t dim;
    int64_t stored_width;
  } cases[] = {{DataType::kInt8, 16, 32},
               {DataType::kInt8, 256, 272},
               {DataType::kInt4, 256, 288},
               {DataType::kFp16, 6, 16},
               {DataType::kFp16, 6, 12}};
  for (const auto& [type, dim, width] : cases) {
    const TableConfig table{
        .name = "t", .num_embeddings = 8, .embedding_dim = dim, .data_type = type};
    const ShardingPlan plan{{{"ebc", "t", kRowWise, {0, 1}, {{0, 0, 3, width}, {3, 0, 5, width}}}}};
    EXPECT_TRUE((place_plan(model_of({table}), topology_for_plan({}, plan), plan)[0].shards ==
                 std::vector<Shard>{{{0, 0, 3, dim}, 0}, {{3, 0, 5, dim}, 1}}));
    EXPECT_MENTIONS(violations(table, kColumnWise, {0, 1},
                               {{0, 0, 8, width / 2}, {0, width / 2, 8, width / 2}}),
                    "the columns were cut on a width of " + std::to_string(width));
    EXPECT_MENTIONS(violations(table, kTableWise, {0}, {{0, 0, 8, width + 1}}), "must have all");
  }
}

TEST(PlanCheck, ListsEveryMismatchWithTheModel) {
  const Model model = model_of({{"movie", 8, 4}, {"user", 8, 4}});
  const ShardingPlan plan{.tables = {{"ebc", "movi", kTableWise, {0}},
                                     {"sparse.ebc", "movie", kTableWise, {0}},
                                     {"ebc", "user", kTableWise, {0}},
                                     {"ebc", "user", kTableWise, {1}}},
                          .world_size = 4};
  EXPECT_EQ(violations(model, plan),
            "the plan is for world_size 4, but the topology has 2\n"
            "the plan names table 'movi' in 'ebc', which the model lacks (did you mean 'movie'?)\n"
            "the plan puts table 'movie' in module 'sparse.ebc', which the model lacks; its "
            "nearest is 'ebc'\n"
            "table 'user' in 'ebc': the plan names it twice\n"
            "table 'movie' in 'ebc': it is missing from the plan\n");
}

TEST(PlanCheck, APartialPlanMayLeaveTablesOut) {
  const Model model = model_of({{"a", 8, 4}, {"b", 8, 4}});
  const ShardingPlan plan{{{"ebc", "b", kTableWise, {0}}}};
  const Placement placement =
      place_plan(model, complete_topology({}), plan, PlanScope::kSomeTables);
  EXPECT_TRUE(placement[0].shards.empty());
  EXPECT_EQ(placement[1].shards.size(), 1);
}

TEST(PlanCheck, AnErrorListsTwentyViolationsAndCountsTheRest) {
  std::vector<TableConfig> tables(23, {"", 8, 4});
  for (size_t i = 0; i < tables.size(); ++i) tables[i].name = "t" + std::to_string(i);
  EXPECT_MENTIONS(refusal([&] { place_plan(model_of(tables), complete_topology({}), {}); }),
                  "table 't19' in 'ebc': it is missing from the plan\n  and 3 more");
}

TEST(PlanCheck, StatedConstraintsBind) {
  TableConfig t{"t", 1, 7};
  t.constraints = {std::vector{kRowWise, kColumnWise}, std::vector{0}, 4};
  EXPECT_EQ(violations(t, kRowWise, {0, 1}), "");  // The shard on rank 1 is empty.
  EXPECT_MENTIONS(violations(t, kTableWise, {0}),
                  "it is table_wise, but its constraint sharding_types is [row_wise, column_wise]");
  EXPECT_MENTIONS(violations(t, kRowWise, {1, 0}),
                  "it uses rank 1, but its constraint ranks is [0]");
  EXPECT_MENTIONS(violations(t, kColumnWise, {0, 0}),
                  "a shard has 3 columns, but its constraint min_partition is 4");
  t.constraints.min_partition = 3;
  EXPECT_EQ(violations(t, kColumnWise, {0, 0}), "");
}

TEST(PlanCheck, AColocatedGroupSharesOneRank) {
  Model model = model_of({{"a", 8, 4}, {"b", 8, 4}});
  for (TableConfig& table : model.modules[0].tables) table.constraints.colocate = "g";
  const TableSharding a{"ebc", "a", kTableWise, {1}};
  EXPECT_EQ(violations(model, {{a, {"ebc", "b", kTableWise, {1}}}}), "");
  for (const TableSharding& b :
       {TableSharding{"ebc", "b", kTableWise, {0}}, TableSharding{"ebc", "b", kRowWise, {1, 0}}}) {
    EXPECT_MENTIONS(violations(model, {{a, b}}),
                    "table 'b' in 'ebc': it uses rank 0, but its colocate group 'g' is on rank 1");
  }
}

TEST(PlanCheck, ShardsOnARankAddUp) {
  const Topology topology{.world_size = 2, .memory_bytes = {100 * kMegabyte}};
  std::vector<TableConfig> tables;
  ShardingPlan plan;
  const auto add_table = [&](const char* name) {
    tables.push_back(table_of_megabytes(name, 80));
    plan.tables.push_back({"ebc", name, kRowWise, {0, 1}});
    return violations(model_of(tables), plan, topology);
  };
  EXPECT_EQ(add_table("a"), "");
  EXPECT_EQ(add_table("b"), "");
  const std::string found = add_table("c");
  EXPECT_MENTIONS(found, "rank 0 needs 114.44 MiB");
  EXPECT_MENTIONS(found, "rank 1 needs 114.44 MiB");
  EXPECT_MENTIONS(found, ": 20000000 bytes too few");
}

TEST(PlanCheck, CapacityIsExactAndAFractionIsOfAllMemory) {
  const Model model = model_of({table_of_megabytes("t", 700)});
  const ShardingPlan plan{{{"ebc", "t", kTableWise, {1}}}};
  Topology topology{.memory_bytes = {0, 1000 * kMegabyte},
                    .reserve_fraction = 0.1,
                    .reserve_bytes = 200 * kMegabyte};
  EXPECT_EQ(violations(model, plan, topology), "");
  Topology with_buffers = topology;
  with_buffers.serving = Serving::kPerRank;
  EXPECT_MENTIONS(violations(model, plan, with_buffers), "rank 1 needs");
  ++topology.reserve_bytes;
  EXPECT_MENTIONS(violations(model, plan, topology), ": 1 byte too few");
}

TEST(PlanCheck, APlacementSurvivesBeingStated) {
  const Model model = model_of({{"a", 5, 7}, {"b", 3, 2}, {"c", 1, 1}});
  const Topology topology = complete_topology({.world_size = 3, .row_alignment = 32});
  const Placement placement = place_plan(model, topology,
                                         {{{"ebc", "c", kRowWise, {1, 0}},
                                           {"ebc", "a", kColumnWise, {1, 0}},
                                           {"ebc", "b", kReplicated}}});
  const ShardingPlan plan = to_plan(model, topology, placement);
  EXPECT_TRUE(topology_for_plan({}, plan) == topology);
  EXPECT_TRUE(place_plan(model, topology, plan) == placement);
}

TEST(TopologyForPlan, TakesWhatTheTopologyLeavesOpen) {
  ShardingPlan plan{{{"ebc", "t", kRowWise, {4, 1}}}};
  EXPECT_EQ(topology_for_plan({}, plan).world_size, 5);
  EXPECT_EQ(topology_for_plan({.world_size = 2}, plan).world_size, 2);
  plan.row_alignment = 32;
  EXPECT_EQ(topology_for_plan({.row_alignment = 8}, plan).row_alignment, 32);
  EXPECT_EQ(topology_for_plan({.row_alignment = 64}, plan).row_alignment, 64);
  plan.row_alignment = 24;
  for (const int64_t own : {0, 64}) {
    EXPECT_MENTIONS(refusal([&] { topology_for_plan({.row_alignment = own}, plan); }),
                    "row_alignment is 24");
  }
}

TEST(Footprint, RowsCarryScaleBiasAndPadding) {
  const TableConfig table{
      .name = "t", .num_embeddings = kMegabyte, .embedding_dim = 8, .data_type = DataType::kInt4};
  const auto bytes = [&](const Block& block, const Topology& topology) {
    return shard_footprint(model_of({table}).modules[0].tables[0], kColumnWise, {block},
                           complete_topology(topology), 1)
        .table_bytes;
  };
  EXPECT_EQ(bytes({0, 0, kMegabyte, 8}, {}), 8 * kMegabyte);
  EXPECT_EQ(bytes({0, 3, kMegabyte, 1}, {}), 8 * kMegabyte);
  EXPECT_EQ(bytes({0, 0, kMegabyte, 8}, {.compute_device = DeviceType::kCuda}), 16 * kMegabyte);
  EXPECT_EQ(bytes({0, 0, kMegabyte, 8}, {.row_alignment = 64}), 64 * kMegabyte);
  EXPECT_EQ(bytes({0, 0, 10, 8}, {}), 128);  // 80 bytes, in whole cache lines.
  EXPECT_EQ(bytes({0, 0, 0, 8}, {}), 0);
}

TEST(Footprint, AShardHoldsItsOwnRemappingAndPositionWeights) {
  TableConfig table{.name = "t",
                    .num_embeddings = 100,
                    .embedding_dim = 3,
                    .data_type = DataType::kFp16,
                    .max_feature_lengths = {10, 7},
                    .num_embeddings_post_pruning = 20};
  const ShardLayout layout = shard_layout(table, {11, 0, 9, 3}, 4);
  EXPECT_EQ(layout.row_stride_bytes, 8);
  EXPECT_EQ(layout.remapping_offset, 128);               // After 72 bytes of rows.
  EXPECT_EQ(layout.position_weights_offset, 128 + 448);  // After 100 int32.
  EXPECT_EQ(layout.total_bytes, 128 + 448 + 128);        // After 17 fp32.
  table.num_embeddings_post_pruning = int64_t{1} << 31;
  EXPECT_EQ(remapping_type(table), ScalarType::kInt64);
}

TEST(Footprint, SaturatesInsteadOfWrapping) {
  const Model model = model_of({{"t", int64_t{1} << 57, 4}});
  const ShardingPlan plan{.tables = {{"ebc", "t", kColumnWise, {0, 0}}}, .row_alignment = 4096};
  const Topology topology = topology_for_plan({.memory_bytes = {kMegabyte}}, plan);
  const PlanCheck check = check_plan(model, topology, plan);
  EXPECT_EQ(rank_footprints(model, topology, check.placement)[0].total_bytes(), kUnlimited);
  EXPECT_EQ(check.violations.size(), 1);
}

TEST(Footprint, BuffersFollowTheWayOfServing) {
  const TableConfig table =
      model_of({{.name = "t", .num_embeddings = 100, .embedding_dim = 8, .pooling_factors = {5}}})
          .modules[0]
          .tables[0];
  const auto bytes = [&](ShardingType type, int64_t rows, Serving serving,
                         ScalarType output = ScalarType::kFloat32) {
    return shard_buffer_bytes(
        table, type, {0, 0, rows, 8},
        complete_topology({.world_size = 3, .serving = serving, .output_dtype = output}), 10);
  };
  constexpr int64_t kInFlight = 2;
  constexpr int64_t kIds = 2 * 5 * 10 * 4;   // Twice the expected ids of ten bags.
  constexpr int64_t kLengths = 32 + 11 * 8;  // With the lookup's description.
  constexpr int64_t kOutputs = 10 * 8 * 4;
  EXPECT_EQ(bytes(kTableWise, 100, Serving::kLocal), 0);
  EXPECT_EQ(bytes(kReplicated, 100, Serving::kPerRank), 0);
  EXPECT_EQ(bytes(kTableWise, 100, Serving::kFrontEnd), kInFlight * (kIds + kLengths + kOutputs));
  EXPECT_EQ(bytes(kTableWise, 100, Serving::kPerRank),
            3 * kInFlight * (kIds + kLengths + kOutputs));
  EXPECT_EQ(bytes(kTableWise, 100, Serving::kSameBatch, ScalarType::kFloat16),
            kInFlight * kOutputs / 2);
  EXPECT_EQ(bytes(kRowWise, 25, Serving::kFrontEnd, ScalarType::kFloat16),
            kInFlight * (kIds / 4 + kLengths + kOutputs));  // Partial sums stay fp32.
  // The one rank without a replica sends half of its batch to each of the two.
  EXPECT_EQ(
      shard_buffer_bytes(table, kReplicated, {0, 0, 100, 8},
                         complete_topology({.world_size = 3, .serving = Serving::kPerRank}), 10, 2),
      kInFlight * (kIds / 2 + 32 + 6 * 8 + kOutputs / 2));
}

}  // namespace
}  // namespace shardwright
