// LibTorch collections in every form, and the tensors that they take and give.

#include <atomic>
#include <sstream>
#include <thread>

#include "shardwright/inference/torch/tensor_bridge.h"
#include "shardwright/tests/torch/net.h"

namespace shardwright {
namespace {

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

}  // namespace
}  // namespace shardwright
