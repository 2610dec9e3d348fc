#include <string>

#include "shardwright/core/plan_check.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/formats/topology_json.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

Model model_of(const std::string& text) { return parse_config(parse_json(text, "m.json")).model; }

// One table "t" with more keys, and more keys at the top level.
std::string one_table(const std::string& table_keys, const std::string& top_keys = "") {
  return R"({"tables": [{"name": "t", "num_embeddings": 8, "embedding_dim": 4, )" + table_keys +
         "}], " + top_keys + "}";
}

std::string config_error(const std::string& text) {
  return refusal([&] { model_of(text); });
}

TEST(Config, ReadsEveryFieldOfVersion1) {
  const auto user = [](const std::string& name) {
    return TableConfig{.name = name,
                       .num_embeddings = 5'000'000'000,
                       .embedding_dim = 4,
                       .feature_names = {name},
                       .pooling_factors = {1},
                       .num_embeddings_post_pruning = 700,
                       .constraints = {.colocate = "users"}};
  };
  const TableConfig movie{
      .name = "movie",
      .num_embeddings = 9742,
      .embedding_dim = 64,
      .feature_names = {"movie", "history"},
      .pooling = Pooling::kMean,
      .data_type = DataType::kInt4,
      .is_weighted = true,
      .pooling_factors = {1, 30.5},
      .batch_sizes = {256, 2},
      .constraints = {std::vector{ShardingType::kTableWise, ShardingType::kColumnWise},
                      std::vector{1, 0}, 16}};
  const TableConfig queries{"queries",       10,    8,  {"queries"}, Pooling::kNone,
                            DataType::kFp16, false, {1}};
  const TableConfig clicks{.name = "clicks",
                           .num_embeddings = 20,
                           .embedding_dim = 12,
                           .feature_names = {"clicks_f0", "clicks_f1"},
                           .pooling_factors = {3, 4},
                           .max_feature_lengths = {9, 0}};
  const Model model{{{"sparse.ebc", ModuleKind::kPooled, {movie, user("user_0"), user("user_1")}},
                     {"ec", ModuleKind::kSequence, {queries}},
                     {"fp", ModuleKind::kPositionWeighted, {clicks}}},
                    256};
  const Topology topology{.world_size = 2,
                          .local_world_size = 1,
                          .compute_device = DeviceType::kCuda,
                          .serving = Serving::kFrontEnd,
                          .memory_bytes = {int64_t{80} << 30, 16'000'000'000},
                          .reserve_fraction = 0.125,
                          .reserve_bytes = 4096,
                          .row_alignment = 64,
                          .max_in_flight = 3,
                          .output_dtype = ScalarType::kBFloat16};

  const Config config = read_config(version_1_file("config.json"));
  EXPECT_TRUE(config.model == model) << format_config(config.model);
  EXPECT_TRUE(config.topology == topology) << format_topology(config.topology);
  EXPECT_TRUE(model_of(format_config(model)) == model);
  EXPECT_TRUE(parse_topology(parse_json(format_topology(topology), "t")) == topology);
}

TEST(Config, DefaultsAreTheDocumentedOnes) {
  const Config config = parse_config(parse_json(one_table(R"("data_type": null)"), "m.json"));
  const TableConfig table{"t", 8, 4, {"t"}, Pooling::kSum, std::nullopt, false, {1}};
  EXPECT_TRUE((config.model == Model{{{"ebc", ModuleKind::kPooled, {table}}}, 512}));
  EXPECT_TRUE(config.topology == Topology());
}

TEST(Config, AnyNameSurvivesARoundTrip) {
  Model model{{{""}}};
  for (const char* name : {"about", "a b.c/d", "表", "*", "\"\\\n", "// no comment"}) {
    model.modules[0].tables.push_back({name, 3, 5});
  }
  model.modules[0].tables[0].constraints.sharding_types.emplace();
  model.modules[0].tables[1].pooling_factors = {1.0 / 3};
  model = complete_model(model);
  EXPECT_TRUE(model_of(format_config(model)) == model) << format_config(model);
}

TEST(Config, TheMostSpecificConstraintWinsFieldByField) {
  const Model model = model_of(R"({
    "tables": [
      {"name": "user", "count": 2, "num_embeddings": 8, "embedding_dim": 4},
      {"name": "a[1]", "num_embeddings": 8, "embedding_dim": 4, "constraints": {"ranks": [7]}}],
    "constraints": {
      "about": "a note",
      "user_1": {"ranks": [2]},
      "*": {"ranks": [0], "min_partition": 4, "sharding_types": ["replicated"]},
      "user_*": {"ranks": [1], "min_partition": 2},
      "ebc/*_0": {"colocate": "g"},
      "a[1]": {"ranks": [3], "min_partition": 1}}})");
  const std::vector<TableConfig>& tables = model.modules[0].tables;
  const std::vector types = {ShardingType::kReplicated};
  EXPECT_TRUE((tables[0].constraints == Constraints{types, std::vector{1}, 2, "g"}));
  EXPECT_TRUE((tables[1].constraints == Constraints{types, std::vector{2}, 2}));
  EXPECT_TRUE((tables[2].constraints == Constraints{types, std::vector{7}, 1}));
}

TEST(Config, ErrorsNameThePlaceAndTheValue) {
  const std::pair<std::string, const char*> cases[] = {
      {"[]", "m.json: expected an object, but found a list"},
      {"{}", "needs 'tables' or 'modules'"},
      {R"({"tables": []})", "m.json: the model has no tables"},
      {R"({"version": 2, "new_key": 1})", "version 2 needs a newer Shardwright"},
      {R"({"tables": [{"name": "t", "embedding_dim": 4}]})", "[0]: 'num_embeddings' is required"},
      {R"({"tables": [{"name": "t", "num_embeddings": 1, "embedding_dim": 65537}]})",
       "tables[0].embedding_dim: expected a whole number from 1 to 65536, but found 65537"},
      {R"({"tables": [{"name": "t", "num_embeddings": 1e18, "embedding_dim": 8}]})", "2^60"},
      {one_table("", R"("modules": [])"), "both 'modules' and 'tables'"},
      {one_table(R"("pooling_factor": [1])"), "the nearest valid key is 'pooling_factors'"},
      {one_table(R"("data_type": "int3")"), "expected one of INT8, INT4, INT2, FP16, FP32"},
      {one_table(R"("pooling": "none")"), "m.json: table 't' in 'ebc': pooling is NONE"},
      {one_table(R"("count": 0)"), "tables[0].count"},
      {one_table(R"("count": 1000001)"), "limit of 1000000 tables"},
      {one_table(R"("count": 9223372036854775807)"), "limit of 1000000 tables"},
      {one_table("", R"("constraints": {"x*": {}})"), "'x*' matches no table"},
      {one_table("", R"("constraints": {"ranks": [0]})"), "under a table's name or a glob"},
      {one_table("", R"("constraints": {"t*": {"ranks": [0]}, "*t": {"ranks": [1]}})"),
       "give table 't' different ranks"},
      {one_table("", R"("topology": {"world_size": 65537})"), "topology.world_size"},
      {one_table("", R"("topology": {"memory": []})"), "topology.memory: the list is empty"},
      {one_table("", R"("topology": {"memory": [1, "8G"]})"), "memory[1]: '8G' is not a size"},
      {one_table("", R"("topology": {"output_dtype": "int32"})"), "one of fp32, fp16, bf16"},
  };
  for (const auto& [text, message] : cases) EXPECT_MENTIONS(config_error(text), message) << text;
}

TEST(Config, ASmallFileCannotExpandWithoutBound) {
  std::string factors;
  for (int i = 0; i < 1000; ++i) factors += "1,";
  EXPECT_MENTIONS(
      config_error(R"({"tables": [{"count": 1e6, "name": ")" + std::string(1000, 'n') +
                   R"(", "num_embeddings": 1, "embedding_dim": 1, "pooling_factors": [)" + factors +
                   "]}]}"),
      "would exceed the limit of 256.00 MiB");
}

TEST(Config, ComesFromACheckpointsMetadata) {
  const ScratchFolder folder;
  const Model model = model_of(one_table(R"("data_type": "int2")"));
  SafetensorsWriter(folder / "with", {}, {{kConfigMetadataKey, format_config(model)}}).commit();
  SafetensorsWriter(folder / "without", {}).commit();
  EXPECT_TRUE(read_config(folder / "with").model == model);
  EXPECT_MENTIONS(refusal([&] { read_config(folder / "without"); }), "with no model config");
}

TEST(TopologyFile, ReadsEveryFieldOfVersion1) {
  const Topology expected{.world_size = 4,
                          .local_world_size = 2,
                          .compute_device = DeviceType::kCuda,
                          .serving = Serving::kPerRank,
                          .memory_bytes = {1'500'000'000},
                          .reserve_fraction = 0.25,
                          .reserve_bytes = 1 << 20,
                          .row_alignment = 32,
                          .max_in_flight = 1,
                          .output_dtype = ScalarType::kFloat16,
                          .costs = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 1, 14, 15, 16, 17}};
  EXPECT_TRUE(read_topology(version_1_file("topology.json")) == expected);
}

TEST(Config, AGlobTakesCharactersNotBytes) {
  const Model model =
      model_of(R"({"constraints": {"?": {"ranks": [1]}, "[éè]t*": {"ranks": [2]}}, "tables": [
      {"name": "名", "num_embeddings": 1, "embedding_dim": 1}, {"name": "été", "num_embeddings": 1, "embedding_dim": 1}]})");
  EXPECT_EQ(model.modules[0].tables[0].constraints.ranks, std::vector{1});
  EXPECT_EQ(model.modules[0].tables[1].constraints.ranks, std::vector{2});
}

TEST(TopologyFile, OverridesOnlyWhatItStates) {
  const ScratchFolder folder;
  const Topology topology = read_topology(
      folder.write("t.json", R"({"version": 1, "memory": "1KiB", "serving": "LOCAL"})"),
      {.world_size = 3, .serving = Serving::kPerRank, .memory_bytes = {1, 2, 3}});
  EXPECT_TRUE((topology == Topology{.world_size = 3, .memory_bytes = {1024}}));
}

ShardingPlan plan_of(const std::string& tables) {
  return parse_plan(parse_json(R"({"plan": {"ebc": {)" + tables + "}}}", "p.json"));
}

TEST(PlanFile, Version1IsWrittenAndReadExactly) {
  ShardingPlan plan{.tables = {{"ebc",
                                "user",
                                ShardingType::kRowWise,
                                {3, 0},
                                {{0, 0, 4'294'967'301, 4}, {4'294'967'301, 0, 705'032'699, 4}}},
                               {"about", "queries", ShardingType::kColumnWise, {2, 2, 1}},
                               {"ebc", "about", ShardingType::kReplicated}},
                    .world_size = 4,
                    .row_alignment = 64,
                    .estimate = PlanEstimate{0.25, 0.1, {{0.25, 10'000'000'000}, {2, 0}}}};
  EXPECT_EQ(format_plan(plan, {4, 2, DeviceType::kCuda}), contents_of(version_1_file("plan.json")));

  plan.estimate.reset();
  std::swap(plan.tables[1], plan.tables[2]);
  EXPECT_TRUE(read_plan(version_1_file("plan.json")) == plan);
}

TEST(PlanFile, TorchRecsOwnLoadsUntouched) {
  const ShardingPlan plan = plan_of(R"(
    "t_0": {"sharding_type": "table_row_wise", "compute_kernel": "dense", "ranks": [2, 1], "shards": [
      {"shard_offsets": [0, 0], "shard_sizes": [3, 16], "placement": "rank:0/cpu"},
      {"shard_offsets": [3, 0], "shard_sizes": [5, 16], "placement": "rank:0/cpu"}]},
    "t_1": {"sharding_type": "table_column_wise", "ranks": null, "shards": [
      {"shard_offsets": [0, 0], "shard_sizes": [8, 1], "placement": "rank:1/cuda:1"},
      {"shard_offsets": [0, 1], "shard_sizes": [8, 3], "placement": "rank:0"}]},
    "t_2": {"sharding_type": "data_parallel", "ranks": null, "shards": null})");
  const Placement expected = {
      {ShardingType::kRowWise, {{{0, 0, 3, 4}, 2}, {{3, 0, 5, 4}, 1}}},
      {ShardingType::kColumnWise, {{{0, 0, 8, 1}, 1}, {{0, 1, 8, 3}, 0}}},
      {ShardingType::kReplicated, {{{0, 0, 8, 4}, 0}, {{0, 0, 8, 4}, 1}, {{0, 0, 8, 4}, 2}}}};
  EXPECT_TRUE(place_plan(model_of(one_table(R"("count": 3)")), topology_for_plan({}, plan), plan) ==
              expected);
}

TEST(PlanFile, ErrorsNameThePlaceAndTheValue) {
  const std::string shard =
      R"("t": {"sharding_type": "row_wise", "shards": [{"shard_sizes": [1, 1],)";
  const std::pair<std::string, const char*> cases[] = {
      {R"("t": {"ranks": [0]})", "p.json: plan.ebc.t: 'sharding_type' is required"},
      {R"("t": {"sharding_type": "rowwise"})", "did you mean 'row_wise'?"},
      {R"("t": {"sharding_type": "row_wise", "rank": 0})", "nearest valid key is 'ranks'"},
      {R"("t": {"sharding_type": "row_wise", "ranks": [4294967296]})", "t.ranks[0]: expected"},
      {R"("sharding_type": "table_wise")", "a table must be inside its module"},
      {shard + R"("shard_offsets": [0]}]})", "shard_offsets: expected [rows, columns]"},
      {shard + R"("shard_offsets": [0, 0]}]})", "shards[0]: it has no rank"},
      {shard + R"("shard_offsets": [0, 0], "placement": "cuda:1"}]})", "found the text 'cuda:1'"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_MENTIONS(refusal([&] { plan_of(text); }), message) << text;
  }
}

}  // namespace
}  // namespace shardwright
