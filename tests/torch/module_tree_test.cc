// Quantizing, sharding, loading, saving and refreshing a LibTorch module tree.

#include <memory>

#include <torch/nn/modules/linear.h>

#include "shardwright/formats/batch_file.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/torch/tensor_bridge.h"
#include "shardwright/tests/torch/net.h"

namespace shardwright {
namespace {

TEST(ModuleTreeTest, ReadsStridedWeights) {
  Net net;
  for (const at::Tensor& tensor : net.parameters()) tensor.set_data(strided(tensor.detach()));
  const at::Tensor expected = Net().everything(features());
  EXPECT_SAME(net.everything(features()), expected);
  convert(net, Form::kRowWise);
  EXPECT_SAME(net.everything(features()), expected);
}

TEST(ModuleTreeTest, TablesThatShareAWeightStayOneTable) {
  Net net;
  net.positions->parameters().front().set_data(net.sequence->parameters().front().detach());
  convert(net, Form::kPlanned);
  EXPECT_EQ(model_of(net).modules[2].tables[0].tied_to, "sequence/recent");
  EXPECT_EQ(model_of(*net.positions).modules[0].tables[0].tied_to, std::nullopt);
  update_rows(net, "recent", at::arange(9), at::zeros({9, 2}));
  EXPECT_SAME(net.positions->forward(features()).values(), at::zeros({3, 2}));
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
