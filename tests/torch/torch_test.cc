// The LibTorch face. One file, because each that includes LibTorch is slow to compile.

#include <atomic>
#include <filesystem>
#include <memory>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include <gtest/gtest.h>
#include <torch/nn/modules/linear.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/formats/batch_file.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/torch/collections.h"
#include "shardwright/inference/torch/module_tree.h"
#include "shardwright/inference/torch/tensor_bridge.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright {
namespace {

using Ids = std::vector<int64_t>;
using Names = std::vector<std::string>;
using Tables = std::vector<TableConfig>;
using torch::nn::Module;

#define EXPECT_SAME(actual, expected) EXPECT_PRED2(same, actual, expected)
#define EXPECT_REFUSED(statement, fragment) EXPECT_MENTIONS(refusal([&] { statement; }), fragment)

bool same(const at::Tensor& a, const at::Tensor& b) { return a.dtype() == b.dtype() && a.equal(b); }

at::Tensor longs(const Ids& values) { return at::tensor(at::IntArrayRef(values)); }

// The same values, at every other place of a larger tensor.
at::Tensor strided(const at::Tensor& tensor) {
  return at::stack({tensor, tensor.neg()}, -1).select(-1, 0);
}

at::Tensor parameter(const Module& module, const std::string& name) {
  return module.named_parameters()[name].detach();
}

std::filesystem::path scratch(const std::string& name) { return testing::TempDir() + name; }

ShardingPlan plan_all(const Module& root, ShardingType type, const std::vector<int>& ranks) {
  ShardingPlan plan;
  for (const ModuleConfig& module : model_of(root).modules) {
    for (const TableConfig& table : module.tables) {
      plan.tables.push_back({module.path, table.name, type, ranks});
    }
  }
  return plan;
}

// One collection of each kind. Weights are distinct multiples of 1/4 that fp16 holds and means
// are over powers of two, so float, FP16 and every plan must give exactly the same sums.
struct Net : Module {
  Net() {
    int64_t next = 1;
    for (const at::Tensor& tensor : parameters()) {
      tensor.detach().copy_(at::arange(next, next + tensor.numel()).div(4).view(tensor.sizes()));
      next += tensor.numel();
    }
    ebc->set_index_remapping("tag", at::tensor({2, -1, 0, 1, -1, 2}));
  }

  at::Tensor row(const std::string& table, int64_t index) const {
    return parameter(*this, table + ".weight")[index];
  }
  at::Tensor everything(const KeyedJaggedTensor& features) const {
    return at::cat({ebc->forward(features).values().flatten(),
                    sequence->forward(features)["history"].values().flatten(),
                    positions->forward(features).values().flatten()});
  }

  EmbeddingBagCollection ebc = register_module(
      "ebc", EmbeddingBagCollection(
                 Tables{{"movie.v2", 9, 4, {"movie", "history"}},
                        {"rated", 9, 3, {"history"}, Pooling::kMean, {}, /*is_weighted=*/true},
                        {.name = "tag",
                         .num_embeddings = 6,
                         .embedding_dim = 2,
                         .num_embeddings_post_pruning = 3}}));
  EmbeddingCollection sequence =
      register_module("sequence", EmbeddingCollection(Tables{{"recent", 9, 2, {"history"}}}));
  FeatureProcessedEmbeddingBagCollection positions = register_module(
      "positions", FeatureProcessedEmbeddingBagCollection(Tables{{.name = "query",
                                                                  .num_embeddings = 9,
                                                                  .embedding_dim = 2,
                                                                  .feature_names = {"history"},
                                                                  .max_feature_lengths = {4}}}));
};

KeyedJaggedTensor features() {
  return KeyedJaggedTensor(make_batch({
      {"tag", {{0, 1}, {-1}, {3, 5}}},
      {"unused", {{99}, {}, {}}},
      {"history", {{1, 5, -1, 8}, {}, {2, 0}}, {{0.5F, 2, 3, 1}, {}, {4, 0.25F}}},
      {"movie", {{3}, {4}, {8}}},
  }));
}

enum class Form { kFloat, kQuantized, kColumnWise, kRowWise, kPlanned };

void convert(Module& root, Form form, const RuntimeOptions& runtime = {}) {
  if (form == Form::kFloat) return;
  quantize_inference_model(root, {.quantization_dtype = DataType::kFp16, .runtime = runtime});
  if (form == Form::kQuantized) return;
  ShardOptions options{.topology = {.world_size = 2}, .runtime = runtime};
  if (form != Form::kPlanned) {
    options.sharding_plan = plan_all(
        root, form == Form::kRowWise ? ShardingType::kRowWise : ShardingType::kColumnWise, {1, 0});
  }
  shard_quant_model(root, options);
}

TEST(FreshWeights, ReachEveryCollectionAndLookupOfATree) {
  for (const Form form : {Form::kQuantized, Form::kColumnWise}) {
    Net in_float;
    Net net;
    convert(net, form);
    const std::filesystem::path original = scratch("original.safetensors");
    save_quantized_checkpoint(net, original);
    const GroupedLookup grouped(net, {.groups = {{"g", {"movie"}}}});
    const at::Tensor before = net.everything(features());
    const at::Tensor grouped_before = grouped.forward(features())["g"];

    const at::Tensor rows = at::arange(8).to(at::kFloat).view({2, 4});
    update_rows(net, "movie.v2", longs({3, 5}), strided(rows));
    in_float.row("ebc.embedding_bags.movie.v2", 3).copy_(rows[0]);
    in_float.row("ebc.embedding_bags.movie.v2", 5).copy_(rows[1]);
    EXPECT_SAME(net.everything(features()), in_float.everything(features()));
    EXPECT_SAME(grouped.forward(features())["g"][0], rows[0]);

    engine_of(net).reload(original);
    EXPECT_SAME(net.everything(features()), before);
    EXPECT_SAME(grouped.forward(features())["g"], grouped_before);
    EXPECT_EQ(engine_of(net).stats().requests, 12);

    shard_quant_model(*net.sequence);
    EXPECT_REFUSED(engine_of(net), "'ebc' and 'sequence' were not sharded together");
  }
}

class EveryForm : public testing::TestWithParam<Form> {
 protected:
  EveryForm() { convert(net, GetParam()); }

  const Net in_float;
  Net net;
};

INSTANTIATE_TEST_SUITE_P(Collections, EveryForm,
                         testing::Values(Form::kFloat, Form::kQuantized, Form::kColumnWise,
                                         Form::kRowWise, Form::kPlanned));

TEST_P(EveryForm, PoolsByTheLookupRules) {
  const auto row = [&](const std::string& table, int64_t index) {
    return in_float.row("ebc.embedding_bags." + table, index);
  };
  const KeyedTensor out = net.ebc(features());
  EXPECT_EQ(out.keys(), (Names{"movie", "history@movie.v2", "history@rated", "tag"}));
  EXPECT_EQ(out.length_per_key(), (Ids{4, 4, 3, 2}));
  EXPECT_SAME(out.values().slice(1, 8, 11), out["history@rated"]);
  EXPECT_SAME(out["movie"][2], row("movie.v2", 8));
  EXPECT_SAME(out["history@movie.v2"][0],
              row("movie.v2", 1) + row("movie.v2", 5) + row("movie.v2", 8));
  EXPECT_SAME(out["history@rated"][0],
              (row("rated", 1) * 0.5 + row("rated", 5) * 2 + row("rated", 8)) / 4);
  EXPECT_SAME(out["history@rated"][1], at::zeros({3}));
  EXPECT_SAME(out["tag"],
              at::stack({row("tag", 2), at::zeros({2}), row("tag", 1) + row("tag", 2)}));
}

TEST_P(EveryForm, GivesSequencesAndPositionWeights) {
  const JaggedTensor history = net.sequence(features())["history"];
  at::Tensor rows = parameter(in_float, "sequence.embeddings.recent.weight")
                        .index_select(0, longs({1, 5, 0, 8, 2, 0}));
  rows[2].zero_();
  EXPECT_SAME(history.values(), rows);
  EXPECT_SAME(history.offsets(), longs({0, 4, 4, 6}));

  const std::string query = "positions._embedding_bag_collection.embedding_bags.query";
  const at::Tensor weights =
      parameter(in_float, "positions._feature_processors.position_weights.history");
  const at::Tensor out = net.positions(features())["history"];
  EXPECT_SAME(out[0], in_float.row(query, 1) * weights[0] + in_float.row(query, 5) * weights[1] +
                          in_float.row(query, 8) * weights[3]);
  EXPECT_SAME(out[2], in_float.row(query, 2) * weights[0] + in_float.row(query, 0) * weights[1]);
}

TEST_P(EveryForm, TakesStridedInt32OffsetsInAnyKeyOrder) {
  const KeyedJaggedTensor in = features().permute({3, 0, 2});
  const at::Tensor expected = in_float.everything(features());
  EXPECT_SAME(net.everything(KeyedJaggedTensor::from_lengths_sync(
                  in.keys(), strided(in.values()), strided(in.lengths()), strided(in.weights()))),
              expected);
  EXPECT_SAME(net.everything(KeyedJaggedTensor::from_offsets_sync(
                  in.keys(), strided(in.values().to(at::kInt)), strided(in.offsets().to(at::kInt)),
                  in.weights())),
              expected);
}

TEST_P(EveryForm, TakesABatchOfNone) {
  const auto none =
      KeyedJaggedTensor::from_lengths_sync(features().keys(), longs({}), longs({}), at::empty({0}));
  EXPECT_SAME(net.ebc(none).values(), at::empty({0, 13}));
  EXPECT_SAME(net.sequence(none)["history"].values(), at::empty({0, 2}));
}

TEST_P(EveryForm, ExpandsRequestFeaturesUnlessAskedNotTo) {
  const KeyBags movie{"movie", {{3}, {4}, {8}}};
  const KeyBags tag{"tag", {{0}, {2}, {3}}};
  const KeyedJaggedTensor once =
      KeyedJaggedTensor(
          make_batch({{"history", {{1, 5}, {7}, {2}}, {{2, 3}, {1}, {4}}}, movie, tag}))
          .broadcast_requests({"history"}, {2, 0, 1});
  const KeyedJaggedTensor repeated(
      make_batch({{"history", {{1, 5}, {1, 5}, {2}}, {{2, 3}, {2, 3}, {4}}}, movie, tag}));
  EXPECT_SAME(net.everything(once), in_float.everything(repeated));
  EXPECT_SAME(net.everything(KeyedJaggedTensor::from_lengths_sync(
                  once.keys(), once.values(), once.lengths(), once.weights(),
                  {once.stride_per_key(), strided(once.inverse_indices())})),
              in_float.everything(repeated));

  const GroupedOutputs out = GroupedLookup(net, {.expand = false}).forward(once);
  EXPECT_SAME(out["ebc/history@rated"][1], in_float.row("ebc.embedding_bags.rated", 7));
  EXPECT_SAME(out.sequence("sequence/history").lengths(), longs({2, 1, 1}));
}

TEST_P(EveryForm, RegroupsSeveralCollections) {
  const OutputSpec spec{.groups = {{"user", {"positions/history", "history@rated"}},
                                   {"item", {"tag", "movie"}},
                                   {"recent", {"sequence/history"}}},
                        .dtype = ScalarType::kBFloat16};
  const GroupedLookup lookup(net, spec);
  const GroupedOutputs out = lookup.forward(features());
  const KeyedTensor pooled = in_float.ebc->forward(features());
  const at::Tensor positions = in_float.positions->forward(features()).values();
  EXPECT_SAME(out["user"], at::cat({positions, pooled["history@rated"]}, 1).to(at::kBFloat16));
  EXPECT_SAME(out["item"], at::cat({pooled["tag"], pooled["movie"]}, 1).to(at::kBFloat16));
  EXPECT_SAME(out.sequence("recent").lengths(), longs({4, 0, 2}));
  EXPECT_REFUSED(out["usr"], "no output group 'usr'; the nearest is 'user'");
  EXPECT_REFUSED(out.sequence("user"), "'user' is pooled");
  EXPECT_REFUSED(lookup.forward_into(features(), at::empty({3, 5})), "but the lookup writes 3");
}

TEST_P(EveryForm, WritesIntoAColumnSlice) {
  const at::Tensor wide = at::full({3, 20}, -7.0F);
  const at::Tensor expected = wide.clone();
  expected.slice(1, 5, 18).copy_(in_float.ebc->forward(features()).values().detach());
  const KeyedTensor out = net.ebc->forward_into(features(), wide.slice(1, 5, 18));
  EXPECT_SAME(wide, expected);
  EXPECT_EQ(out["movie"].data_ptr(), wide.slice(1, 5).data_ptr());
  EXPECT_REFUSED(net.ebc->forward_into(features(), wide), "fp32 [3, 13]");
  EXPECT_REFUSED(net.ebc->forward_into(features(), at::empty({3, 13}, at::kHalf)), "fp16 [3, 13]");
  EXPECT_REFUSED(net.ebc->forward_into(features(), at::empty({3, 13}).requires_grad_()),
                 "requires a gradient");
}

TEST_P(EveryForm, RefusesBadBatchesAndServesTheNext) {
  const auto batch = [](const std::vector<KeyBags>& keys) {
    return KeyedJaggedTensor(make_batch(keys));
  };
  EXPECT_REFUSED(net.sequence(batch({{"history", {{1}, {9}}}})),
                 "feature 'history', sample 1: id 9 is outside table 'recent'");
  EXPECT_REFUSED(net.sequence(batch({{"history", {{-2}}}})), "id -2 is outside");
  EXPECT_REFUSED(net.sequence(batch({{"histroy", {{1}}}})), "no key 'history'");
  EXPECT_REFUSED(net.sequence(batch({{"history", {{1}}}, {"history", {{2}}}})), "twice");
  EXPECT_REFUSED(net.sequence(batch({{"history", {{1}}}, {"other", {{2}, {3}}}})),
                 "needs inverse_indices");
  EXPECT_REFUSED(net.positions(batch({{"history", {{1, 2, 3, 4, 5}}}})), "position weights for 4");
  EXPECT_REFUSED(net.ebc(batch({{"history", {{1}}}, {"movie", {{1}}}, {"tag", {{1}}}})),
                 "is weighted, but the batch has no weights");
  const auto look_up = [&](const at::Tensor& values, const at::Tensor& weights = {}) {
    net.sequence(KeyedJaggedTensor::from_lengths_sync({"history"}, values, longs({1}), weights));
  };
  EXPECT_REFUSED(look_up(at::ones({1})), "values is fp32 [1], but must be an int32 or int64");
  EXPECT_REFUSED(look_up(at::ones({1}, at::kShort)), "values has dtype Short");
  EXPECT_REFUSED(look_up(longs({1}).to(at::kMeta)), "values is on device meta");
  EXPECT_REFUSED(look_up(longs({1}).view({1, 1, 1})), "values has 3 dimensions");
  EXPECT_REFUSED(look_up(longs({1, 2})), "bags hold 1 id");
  EXPECT_REFUSED(look_up(longs({1}), at::ones({1}, at::kDouble)), "weights is fp64 [1]");
  EXPECT_SAME(net.everything(features()), in_float.everything(features()));
}

TEST_P(EveryForm, ServesManyThreadsInInferenceMode) {
  std::atomic<int> right = 0;
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (size_t t = 0; t < 4; ++t) {
      const auto in = KeyedJaggedTensor::concat(std::vector(t + 1, features()));
      threads.emplace_back([&, in, expected = in_float.everything(in).detach()] {
        const c10::InferenceMode inference;
        for (int call = 0; call < 20; ++call) right += same(net.everything(in), expected) ? 1 : 0;
      });
    }
  }
  EXPECT_EQ(right, 80);
}

TEST(KeyedJaggedTensorTest, SharesAndKeepsItsTensors) {
  at::Tensor values = longs({1, 5, 3, 4, 6});
  const void* memory = values.data_ptr();
  const auto in = KeyedJaggedTensor::from_offsets_sync({"a", "b"}, values, longs({0, 2, 2, 3, 5}));
  values.reset();
  EXPECT_EQ(in.values().data_ptr(), memory);
  EXPECT_EQ(in.stride(), 2);
  EXPECT_EQ(in.length_per_key(), (Ids{2, 3}));
  EXPECT_SAME(in.lengths(), longs({2, 0, 1, 2}));
  EXPECT_FALSE(in.weights().defined());
  EXPECT_SAME(in["b"].values(), longs({3, 4, 6}));
  EXPECT_SAME(in["b"].offsets(), longs({0, 1, 3}));
  EXPECT_SAME(in.permute({1, 0}).values(), longs({3, 4, 6, 1, 5}));
  EXPECT_EQ(in.split({1, 1})[1].keys(), Names{"b"});
  EXPECT_SAME(KeyedJaggedTensor::concat({in, in.permute({1, 0})}).values(),
              longs({1, 5, 1, 5, 3, 4, 6, 3, 4, 6}));
  EXPECT_REFUSED(in["c"], "no key 'c'");
}

TEST(KeyedTensorTest, ChecksItsKeys) {
  const at::Tensor values = at::arange(6).view({2, 3});
  EXPECT_SAME(KeyedTensor({"a", "b"}, {1, 2}, values)["b"], values.slice(1, 1));
  EXPECT_REFUSED(KeyedTensor({"a", "b"}, {1, 2}, values)["c"], "no key 'c'");
  EXPECT_REFUSED(KeyedTensor({"a", "b"}, {1, 1}, values), "a matrix of 2 columns");
  EXPECT_REFUSED(KeyedTensor({"a", "a"}, {1, 2}, values), "listed twice");
}

TEST(FloatCollectionTest, FollowsItsParametersAndHasGradients) {
  EmbeddingBagCollection ebc(Tables{{"t", 3, 2}});
  const KeyedJaggedTensor in(make_batch({{"t", {{2, 2, -1}}}}));
  const at::Tensor weight = ebc->named_parameters()["embedding_bags.t.weight"];
  ebc(in).values().sum().backward();
  EXPECT_SAME(weight.grad().select(1, 0), at::tensor({0.0F, 0.0F, 2.0F}));
  weight.data().fill_(3);
  EXPECT_SAME(ebc(in).values(), at::full({1, 2}, 6.0F));
}

TEST(FloatCollectionTest, SurvivesAnArchiveAndAChangeOfDtype) {
  Net net;
  net.ebc->set_index_remapping("tag", longs({0, 0, 1, 1, 2, 2}));
  std::stringstream bytes;
  torch::serialize::OutputArchive written;
  net.ebc->save(written);
  written.save_to(bytes);
  torch::serialize::InputArchive read;
  read.load_from(bytes);
  EmbeddingBagCollection copy(net.ebc->table_configs());
  copy->load(read);
  copy->to(at::kHalf);
  EXPECT_SAME(copy(features()).values(), net.ebc(features()).values());
  convert(*copy, Form::kQuantized);
  EXPECT_SAME(copy(features()).values(), net.ebc(features()).values());
  EXPECT_REFUSED(copy->save(written), "save_quantized_checkpoint");
}

TEST(FloatCollectionTest, RefusesABadRemapping) {
  Net net;
  EXPECT_REFUSED(net.ebc->set_index_remapping("tag", longs({0, 0, 3, 0, 0, 0})), "id 2 to row 3");
  EXPECT_REFUSED(net.ebc->set_index_remapping("tag", longs({0})), "int32 or int64 [6]");
  EXPECT_REFUSED(net.ebc->set_index_remapping("rated", longs({0})), "post_pruning");
  EXPECT_REFUSED(net.ebc->set_index_remapping("tags", longs({0})), "did you mean 'tag'");
}

TEST(ModuleTreeTest, ReadsStridedWeights) {
  Net net;
  for (const at::Tensor& tensor : net.parameters()) tensor.set_data(strided(tensor.detach()));
  const at::Tensor expected = Net().everything(features());
  EXPECT_SAME(net.everything(features()), expected);
  convert(net, Form::kRowWise);
  EXPECT_SAME(net.everything(features()), expected);
}

TEST(ModuleTreeTest, FreesOldWeightsWhileLookupsAndOutputsLive) {
  Net net;
  const GroupedLookup lookup(net);
  const auto floats = net.parameters().front().storage().getWeakStorageImpl();
  const at::Tensor expected = lookup.forward(features())["ebc"].detach();
  // An engine holds its executor, so the executor's end marks the engine's.
  std::shared_ptr<Executor> executor = make_thread_pool(1);
  convert(net, Form::kQuantized, {.executor = executor});
  EXPECT_TRUE(floats.expired());
  EXPECT_TRUE(net.parameters().empty());
  const at::Tensor quantized = lookup.forward(features())["ebc"];
  net.everything(features());
  EXPECT_GT(executor.use_count(), 1);
  shard_quant_model(net, {.topology = {.world_size = 3}});
  EXPECT_EQ(executor.use_count(), 1);
  EXPECT_SAME(quantized, expected);
  EXPECT_SAME(lookup.forward(features())["ebc"], expected);
}

TEST(ModuleTreeTest, AssignsTypesAndKeepsThemThroughSharding) {
  const auto net = std::make_shared<Net>();
  quantize_inference_model(
      net, {.quantization_dtype = DataType::kInt4,
            .per_table_weight_dtype = {{"rated", DataType::kFp32}, {"ebc/tag", DataType::kInt2}},
            .output_dtype = ScalarType::kFloat16});
  const at::Tensor quantized = net->everything(features());
  EXPECT_EQ(quantized.scalar_type(), at::kHalf);
  const auto [model, plan] =
      shard_quant_model(net, {.sharding_plan = plan_all(*net, ShardingType::kColumnWise, {2, 0})});
  EXPECT_EQ(model, net);
  EXPECT_EQ(plan.world_size, 3);
  EXPECT_EQ(plan.tables[0].shards[1], (Block{0, 2, 9, 2}));
  EXPECT_SAME(net->everything(features()), quantized);
  std::vector<DataType> types;
  for (const TableConfig& table : net->ebc->table_configs()) types.push_back(table.type());
  EXPECT_EQ(types, (std::vector{DataType::kInt4, DataType::kFp32, DataType::kInt2}));
  EXPECT_REFUSED(quantize_inference_model(net, {.quantization_dtype = DataType::kInt8}),
                 "is INT4 already");
}

TEST(ModuleTreeTest, ChangesNothingIfItThrows) {
  Net net;
  const at::Tensor expected = net.everything(features());
  EXPECT_REFUSED(
      quantize_inference_model(net, {.per_table_weight_dtype = {{"ratd", DataType::kInt4}}}),
      "'ratd', but there is no such table; the nearest is 'rated'");
  EXPECT_THROW(shard_quant_model(net, {.topology = {.memory_bytes = {8}}}), Error);
  ShardingPlan plan = plan_all(net, ShardingType::kTableWise, {0});
  plan.tables.pop_back();
  EXPECT_REFUSED(shard_quant_model(net, {.sharding_plan = plan}), "'query'");
  net.positions->parameters().front().detach()[7].fill_(NAN);  // A row that is not looked up.
  EXPECT_REFUSED(quantize_inference_model(net), "table 'query' in 'positions': row 7");
  EXPECT_FALSE(net.ebc->is_quantized());
  EXPECT_FALSE(net.ebc->table_configs().front().data_type.has_value());
  EXPECT_SAME(net.everything(features()), expected);
  Module empty;
  EXPECT_REFUSED(quantize_inference_model(empty), "no embedding collection");
}

TEST(ModuleTreeTest, KeepsConstraintsForSharding) {
  const Constraints on_rank_2{.ranks = std::vector{2}};
  EmbeddingBagCollection ebc(
      Tables{{.name = "t", .num_embeddings = 4, .embedding_dim = 2, .constraints = on_rank_2}});
  quantize_inference_model(ebc);
  EXPECT_EQ(shard_quant_model(ebc, {.topology = {.world_size = 3}}).plan.tables[0].ranks,
            std::vector{2});
}

TEST(ModuleTreeTest, ShardsUnderAnyRootAndOnceIfRegisteredTwice) {
  const auto net = std::make_shared<Net>();
  const GroupedLookup lookup(*net);
  const at::Tensor expected = net->everything(features());
  convert(*net->positions, Form::kRowWise);
  EXPECT_SAME(net->everything(features()), expected);
  EXPECT_REFUSED(lookup.forward(features()), "'ebc' and 'positions' are looked up together");

  Module outer;
  outer.register_module("first", net->sequence);
  outer.register_module("net", net);
  convert(outer, Form::kQuantized);
  Names paths;
  for (const TableSharding& table : shard_quant_model(outer).tables) {
    paths.push_back(table.module_path);
  }
  EXPECT_EQ(paths, (Names{"first", "net.ebc", "net.ebc", "net.ebc", "net.positions"}));
  EXPECT_SAME(net->everything(features()), expected);
  EXPECT_SAME(lookup.forward(features())["positions"], Net().positions(features()).values());
}

TEST(ModuleTreeTest, CountsSkippedIds) {
  Net net;
  convert(net, Form::kRowWise, {.bad_ids = BadIds::kSkip});
  const KeyedJaggedTensor in(make_batch({{"history", {{9, 1, -1, -5}}}}));
  EXPECT_EQ(net.sequence(in)["history"].values().any(1).nonzero().item<int64_t>(), 1);
  net.sequence(in);
  EXPECT_EQ(net.sequence->skipped_ids(), 4);
  EXPECT_EQ(GroupedLookup(*net.sequence).forward(in).skipped_ids, 2);
}

// Models that TorchRec saved, with its quantized outputs.
class TorchRecModel : public testing::TestWithParam<const char*> {
 protected:
  // The module tree that the fixture's checkpoints were saved from.
  std::shared_ptr<Module> build(at::Device device) const {
    auto root = std::make_shared<Module>();
    root->register_module("dense", torch::nn::Linear(3, 2));
    for (const ModuleConfig& config : read_config(folder / "config.json").model.modules) {
      std::shared_ptr<Module> parent = root;
      std::string name = config.path;
      for (size_t dot = 0; (dot = name.find('.')) != std::string::npos; name.erase(0, dot + 1)) {
        const std::string child = name.substr(0, dot);
        if (!parent->named_children().contains(child)) {
          parent->register_module(child, std::make_shared<Module>());
        }
        parent = parent->named_children()[child];
      }
      if (config.kind == ModuleKind::kPooled) {
        parent->register_module(name, EmbeddingBagCollection(config.tables, device));
      } else if (config.kind == ModuleKind::kSequence) {
        parent->register_module(name, EmbeddingCollection(config.tables, device));
      } else {
        parent->register_module(name,
                                FeatureProcessedEmbeddingBagCollection(config.tables, device));
      }
    }
    return root;
  }

  void expect_torchrec_outputs(const Module& root) const {
    const SafetensorsFile expected(folder / "output_fp32.safetensors");
    const GroupedOutputs out = GroupedLookup(root).forward(batch);
    for (size_t m = 0; m < out.matrices.size(); ++m) {
      std::vector<at::Tensor> parts;
      for (const OutputSlot& slot : out.layout->matrices[m].slots) {
        parts.push_back(
            wrap_tensor(expected.read_tensor(out.layout->outputs[slot.output].full_name)));
      }
      const at::Tensor matrix = at::cat(parts, 1);
      ASSERT_EQ(out.matrices[m].sizes(), matrix.sizes());
      // The two add in different orders, and each is within 1e-5 of the terms' size.
      EXPECT_LE((out.matrices[m] - matrix).abs().max().item<float>(),
                1e-5 * matrix.abs().max().item<float>());
    }
  }

  const std::filesystem::path folder = std::filesystem::path("tests/interop/fixtures") / GetParam();
  const KeyedJaggedTensor batch{read_batch(folder / "batch.safetensors")};
};

INSTANTIATE_TEST_SUITE_P(Fixtures, TorchRecModel,
                         testing::Values("collections", "pooled", "position_collection",
                                         "position_dict", "pruned", "sequence"));

TEST_P(TorchRecModel, LoadsShardsAndSaves) {
  const std::shared_ptr<Module> model = build(at::kCPU);
  load_checkpoint(*model, folder / "float.safetensors");
  shard_quant_model(model, {.sharding_plan = plan_all(*model, ShardingType::kRowWise, {0, 1, 2})});
  expect_torchrec_outputs(*model);

  save_quantized_checkpoint(*model, scratch("saved.safetensors"));
  const std::shared_ptr<Module> again = build(at::kMeta);
  shard_quant_model(again, scratch("saved.safetensors"));
  expect_torchrec_outputs(*again);
}

TEST_P(TorchRecModel, ShardsFromTheMetaDevice) {
  for (const char* name : {"float.safetensors", "split.safetensors", "unsplit.safetensors"}) {
    const std::shared_ptr<Module> model = build(at::kMeta);
    EXPECT_REFUSED(GroupedLookup(*model).forward(batch), "is on device meta");
    EXPECT_REFUSED(shard_quant_model(model), "on the meta device");
    load_checkpoint(*model, folder / name);
    shard_quant_model(model, folder / name, {.topology = {.world_size = 2}});
    expect_torchrec_outputs(*model);
    EXPECT_SAME(parameter(*model, "dense.weight"),
                wrap_tensor(SafetensorsFile(folder / name).read_tensor("dense.weight")));
  }
}

TEST_P(TorchRecModel, IsUnchangedByACheckpointThatDoesNotFit) {
  const std::shared_ptr<Module> model = build(at::kCPU);
  const at::Tensor before = parameter(*model, "dense.weight").clone();
  EXPECT_REFUSED(load_checkpoint(*model, folder / "split.safetensors"),
                 "quantized in the checkpoint");
  model->register_buffer("extra", at::zeros({1}));
  EXPECT_REFUSED(load_checkpoint(*model, folder / "float.safetensors"), "'extra'");
  EXPECT_SAME(parameter(*model, "dense.weight"), before);
  Module wider;
  wider.register_module("dense", torch::nn::Linear(4, 2));
  EXPECT_REFUSED(load_checkpoint(wider, folder / "float.safetensors"),
                 "is fp32 [2, 3], but the module has Float [2, 4]");
}

TEST(CheckpointTest, LoadsATiedLayerFromEitherName) {
  const std::filesystem::path path = "tests/interop/fixtures/pooled/float.safetensors";
  Module tied;
  tied.register_module("dense", tied.register_module("alias", torch::nn::Linear(3, 2)));
  load_checkpoint(tied, path);
  EXPECT_SAME(parameter(tied, "alias.bias"),
              wrap_tensor(SafetensorsFile(path).read_tensor("dense.bias")));
}

}  // namespace
}  // namespace shardwright
