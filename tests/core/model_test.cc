// Completing and checking models and topologies, and naming outputs.

#include "shardwright/core/model.h"

#include <cmath>
#include <string>
#include <vector>

#include "shardwright/core/model_outputs.h"
#include "shardwright/core/topology.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright {
namespace {

using Names = std::vector<std::string>;

std::string model_error(const Model& model) {
  return refusal([&] { complete_model(model); });
}

TEST(CompleteModel, FillsInDefaultsOnce) {
  const Model model = complete_model(
      {{{"ebc",
         ModuleKind::kPooled,
         {{"a", 8, 4},
          {.name = "b", .num_embeddings = 8, .embedding_dim = 4, .pooling_factors = {2, 3}},
          {"c", 8, 4, {"x", "y"}}}},
        {"ec", ModuleKind::kSequence, {{"a", 8, 4}}}}});
  const std::vector<TableRef> tables = list_tables(model);
  EXPECT_EQ(tables[0].config->feature_names, Names{"a"});
  EXPECT_EQ(tables[1].config->feature_names, (Names{"b_f0", "b_f1"}));
  EXPECT_EQ(tables[2].config->pooling_factors, (std::vector<double>{1, 1}));
  EXPECT_EQ(tables[3].config->pooling, Pooling::kNone);
  EXPECT_EQ(tables[3].label(), "table 'a' in 'ec'");
  EXPECT_FALSE(tables[0].config->data_type);
  EXPECT_TRUE(complete_model(model) == model);
}

TEST(CompleteModel, RefusesABadTableByNameFieldAndValue) {
  using T = TableConfig;
  const std::pair<void (*)(T&), const char*> cases[] = {
      {[](T& t) { t.embedding_dim = 0; }, "embedding_dim is 0, but must be from 1 to 65536"},
      {[](T& t) { t.embedding_dim = 65'537; }, "embedding_dim is 65537"},
      {[](T& t) { t.num_embeddings = -3; }, "num_embeddings is -3"},
      {[](T& t) { t.num_embeddings = (int64_t{1} << 57) + 1; }, "limit of 2^60 bytes"},
      {[](T& t) { t.num_embeddings_post_pruning = 9; }, "num_embeddings_post_pruning is 9"},
      {[](T& t) { t.pooling = Pooling::kNone; }, "pooling is NONE, but"},
      {[](T& t) { t.feature_names = {"f", ""}; }, "a feature name is empty"},
      {[](T& t) { t.feature_names = {"f", "f"}; }, "feature 'f' is listed twice"},
      {[](T& t) { t.pooling_factors = {1, 2}; }, "pooling_factors has length 2"},
      {[](T& t) { t.pooling_factors = {-1}; }, "a pooling factor is -1"},
      {[](T& t) { t.pooling_factors = {std::nan("")}; }, "a pooling factor is nan"},
      {[](T& t) { t.batch_sizes = {1, 2}; }, "batch_sizes has length 2"},
      {[](T& t) { t.batch_sizes = {0}; }, "an entry of batch_sizes is 0"},
      {[](T& t) { t.max_feature_lengths = {3}; }, "max_feature_lengths needs a module of kind"},
      {[](T& t) { t.constraints.min_partition = 0; }, "min_partition is 0"},
      {[](T& t) { t.constraints.ranks = std::vector{-1}; }, "constraints.ranks is -1"},
  };
  for (const auto& [spoil, message] : cases) {
    Model model{{{.tables = {{"t", 8, 4, {"f"}}}}}};
    spoil(model.modules[0].tables[0]);
    EXPECT_MENTIONS(model_error(model), "table 't' in 'ebc': ");
    EXPECT_MENTIONS(model_error(model), message);
  }
}

TEST(CompleteModel, RefusesABadStructure) {
  const TableConfig t{"t", 8, 4};
  const ModuleConfig module{.tables = {t}};
  EXPECT_EQ(model_error({}), "the model has no tables");
  EXPECT_MENTIONS(model_error({{module}, 0}), "batch_size is 0");
  EXPECT_EQ(model_error({{module, module}}), "module 'ebc' is declared twice");
  EXPECT_EQ(model_error({{module, {"ec"}}}), "module 'ec' has no tables");
  EXPECT_EQ(model_error({{{.tables = {t, t}}}}), "table 't' in 'ebc' is declared twice");
  EXPECT_MENTIONS(model_error({{{.tables = {{"", 8, 4}}}}}), "has no name");
  EXPECT_MENTIONS(model_error({{{"ec", ModuleKind::kSequence, {{"t", 8, 4, {}, Pooling::kMean}}}}}),
                  "pooling is MEAN, but tables of an EmbeddingCollection take NONE");
  EXPECT_MENTIONS(
      model_error({{{"ec", ModuleKind::kSequence, {{"t", 8, 4, {}, Pooling::kNone, {}, true}}}}}),
      "does not apply weights");
}

TEST(CompleteModel, RefusesOutputsThatWouldShareAName) {
  EXPECT_MENTIONS(model_error({{{.tables = {{"a", 8, 4, {"f"}}, {"b", 8, 4, {"f", "f@a"}}}}}}),
                  "share the name 'ebc/f@a'");
  for (const Names& features : {Names{"f", "f.lengths"}, Names{"f.lengths", "f"}}) {
    EXPECT_MENTIONS(model_error({{{"ec", ModuleKind::kSequence, {{"t", 8, 4, features}}}}}),
                    "share the name 'ec/f.lengths'");
  }
}

TEST(ListOutputs, FollowsTheConfigAndQualifiesSharedFeaturesWithinAModule) {
  const Model model = complete_model({{{.tables = {{"z", 8, 4, {"f", "b"}},
                                                   {"y", 8, 8, {"a", "f"}, Pooling::kMean},
                                                   {"x", 8, 12}}},
                                       {"ec", ModuleKind::kSequence, {{"z", 8, 2, {"f"}}}}}});
  Names described;
  for (const ModelOutput& output : list_outputs(model)) {
    described.push_back(output.full_name + " " + std::to_string(output.table) + "." +
                        std::to_string(output.feature) + " " + std::to_string(output.dim) +
                        (output.is_sequence ? " sequence" : ""));
  }
  EXPECT_EQ(described, (Names{"ebc/f@z 0.0 4", "ebc/b 0.1 4", "ebc/a 1.0 8", "ebc/f@y 1.1 8",
                              "ebc/x 2.0 12", "ec/f 3.0 2 sequence"}));
}

TEST(CompleteTopology, FillsInWorldSizes) {
  EXPECT_EQ(complete_topology({}).world_size, 1);
  EXPECT_EQ(complete_topology({}).capacity_bytes(0), kUnlimited);
  const Topology listed = complete_topology({.memory_bytes = {10, 30, 20}, .reserve_bytes = 15});
  EXPECT_EQ(listed.world_size, 3);
  EXPECT_EQ(listed.local_world_size, 3);
  EXPECT_EQ(listed.capacity_bytes(0), 0);
  EXPECT_EQ(listed.capacity_bytes(2), 5);
  EXPECT_EQ(complete_topology({6, 2}).host_of(5), 2);
}

TEST(CompleteTopology, RefusesByFieldAndValue) {
  const std::pair<Topology, const char*> cases[] = {
      {{.world_size = 65'537}, "world_size is 65537, but must be from 1 to 65536"},
      {{.local_world_size = -1}, "local_world_size is -1"},
      {{.world_size = 3, .memory_bytes = {1, 2}}, "memory lists 2 sizes, but world_size is 3"},
      {{.memory_bytes = {-1}}, "memory is -1 bytes"},
      {{.reserve_fraction = 1}, "reserve_fraction is 1"},
      {{.reserve_bytes = -1}, "reserve_bytes is -1"},
      {{.row_alignment = 48}, "row_alignment is 48"},
      {{.max_in_flight = 0}, "max_in_flight is 0"},
      {{.output_dtype = ScalarType::kInt32}, "output_dtype is int32"},
  };
  for (const auto& [topology, message] : cases) {
    EXPECT_MENTIONS(refusal([&] { complete_topology(topology); }), message);
  }
}

}  // namespace
}  // namespace shardwright
