// Lookups with answers worked out by hand. Each is a fault that a similar system has had.

#include <limits>

#include <gtest/gtest.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/core/random.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/shard.h"
#include "shardwright/quant/cpu/instruction_sets.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "tests/sharding/counting_tables.h"

namespace shardwright {
namespace {

class EveryLayout : public testing::TestWithParam<TableSharding> {
 protected:
  static Rows look_up(const TableConfig& table, const KeyBags& bags) {
    return rows_of(
        load_counting_tables({table}, {GetParam()}).forward(make_batch({bags})).at("t").values);
  }
};

INSTANTIATE_TEST_SUITE_P(Lookup, EveryLayout, testing::ValuesIn(every_layout("t")),
                         [](const auto& test) {
                           return std::string(name_of(test.param.sharding_type));
                         });

TEST_P(EveryLayout, ColumnsKeepTheirOrder) {
  for (const DataType type : {DataType::kInt8, DataType::kInt4}) {
    for (const int dim : {4, 5, 7, 16}) {
      EXPECT_EQ(look_up({"t", 4, dim, {}, Pooling::kSum, type}, {"t", {{2}}}),
                Rows{counting(200, dim)});
    }
  }
}

TEST_P(EveryLayout, MeanDividesByTheWholeBag) {
  EXPECT_EQ(look_up({"t", 8, 4, {}, Pooling::kMean}, {"t", {{0, 1, 5}, {}, {6, -1}, {-1}}}),
            (Rows{counting(200, 4), counting(0, 4, 0), counting(300, 4, 0.5), counting(0, 4, 0)}));
}

TEST_P(EveryLayout, WeightsScaleRowsAndAPrunedRowAddsNothingAtAnyWeight) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  EXPECT_EQ(look_up({.name = "t", .num_embeddings = 8, .embedding_dim = 4, .is_weighted = true},
                    {"t", {{1, 5}, {-1, 3}}, {{2, 0.5}, {kInfinity, 1}}}),
            (Rows{counting(450, 4, 2.5), counting(300, 4)}));
}

TEST_P(EveryLayout, BagsOfAnyLengthAreSummedWhole) {
  KeyBags key{"t"};
  Rows expected;
  for (const int length : {0, 1, 31, 32, 33, 1023, 1024, 1025, 2047, 2048, 2049, 5000, 0}) {
    key.bags.emplace_back(length, 3);
    expected.push_back(counting(static_cast<float>(300 * length), 4, static_cast<float>(length)));
  }
  EXPECT_EQ(look_up({"t", 8, 4}, key), expected);
}

TEST_P(EveryLayout, ABatchOfNoSamplesHasTheOutputsWidthAndType) {
  const ShardedModel model =
      load_counting_tables({{"t", 8, 8}}, {GetParam()}).select({.dtype = ScalarType::kFloat16});
  EXPECT_EQ(describe_tensor(model.forward(make_batch({{"t"}})).at("t").values), "fp16 [0, 8]");
  EXPECT_EQ(rows_of(model.forward(make_batch({{"t", {{}, {1}}}})).at("t").values),
            (Rows{counting(0, 8, 0), counting(100, 8)}));
}

TEST_P(EveryLayout, ABadIdGivesTheSameErrorAndTheNextBatchIsServed) {
  const ShardedModel model = load_counting_tables(
      {{"t", 8, 4}, {"u", 8, 4}}, {GetParam(), {"ebc", "u", ShardingType::kTableWise, {2}}});
  for (const int64_t id : {int64_t{-2}, int64_t{8}, std::numeric_limits<int64_t>::max()}) {
    const Batch batch = make_batch({{"u", {{9}, {}}}, {"t", {{1}, {2, id}}}});
    EXPECT_EQ(refusal([&] { model.forward(batch); }),
              "feature 't', sample 1: id " + std::to_string(id) +
                  " is outside table 't' in 'ebc', whose ids are 0 to 7, or -1 for none");
    EXPECT_EQ(index_at(batch.values, 3), id);
    EXPECT_EQ(rows_of(model.forward(make_batch({{"t", {{7}}}, {"u", {{}}}})).at("t").values),
              Rows{counting(700, 4)});
  }
}

TEST_P(EveryLayout, SkippedIdsAreCountedOnce) {
  const ShardedModel model = load_counting_tables({{"t", 8, 4}}, {GetParam()}, {BadIds::kSkip})
                                 .select({{{"twice", {"t", "t"}}}});
  std::vector<int64_t> long_bag(3000, 8);
  long_bag[2000] = 4;
  const Outputs outputs = model.forward(make_batch({{"t", {{8, -1, 1}, long_bag}}}));
  EXPECT_EQ(outputs.skipped_ids, 3000);
  EXPECT_EQ(rows_of(outputs.at("t").values), (Rows{counting(100, 4), counting(400, 4)}));
}

TEST_P(EveryLayout, ABadIdIsFoundAtAnyPlaceAmongGoodOnes) {
  const ShardedModel model = load_counting_tables({{"t", 8, 4}}, {GetParam()}, {BadIds::kSkip});
  for (const int64_t id :
       {int64_t{-2}, int64_t{8}, (int64_t{1} << 32) + 1, std::numeric_limits<int64_t>::min()}) {
    for (size_t place = 0; place < 19; ++place) {
      std::vector<int64_t> bag(19, 1);
      bag[place] = id;
      const Outputs outputs = model.forward(make_batch({{"t", {bag}}}));
      EXPECT_EQ(outputs.skipped_ids, 1);
      EXPECT_EQ(rows_of(outputs.at("t").values), Rows{counting(1800, 4, 18)});
    }
  }
}

TEST_P(EveryLayout, ManySharedBagsReachTheirSamples) {
  constexpr int64_t kBags = 9000;
  KeyBags key{"t"};
  for (int64_t bag = 0; bag < kBags; ++bag) key.bags.push_back({bag % 17});
  std::vector<int64_t> inverse;
  Rows expected;
  for (int64_t sample = 0; sample < 12'000; ++sample) {
    inverse.push_back(sample * 7919 % kBags);
    expected.push_back(counting(static_cast<float>(inverse.back() % 17 * 100), 4));
  }
  Batch batch = make_batch({key});
  batch.inverse_indices = TensorView::matrix(view_of(inverse).data, ScalarType::kInt64, 1, 12'000);
  for (const int threads : {1, 3}) {
    const ShardedModel model =
        load_counting_tables({{"t", 17, 4}}, {GetParam()}, {.threads = threads});
    EXPECT_TRUE(rows_of(model.forward(batch).at("t").values) == expected);
  }
}

TEST(Lookup, TinyAndOddDimsGiveExactlyTheirValues) {
  for (const DataType type : {DataType::kInt8, DataType::kInt4}) {
    for (const int dim : {1, 3, 5, 7}) {
      const ShardedModel model =
          load_counting_tables({{"t", 4, dim, {}, Pooling::kSum, type}}, {every_layout("t")[0]});
      EXPECT_EQ(rows_of(model.forward(make_batch({{"t", {{2}}}})).at("t").values),
                Rows{counting(200, dim)});
    }
  }
}

// Such an output bypasses the cache, and each table is prefetched during the one before.
TEST(Lookup, ALargeBatchGivesTheBitsOfItsParts) {
  constexpr int kParts = 8;
  constexpr int kSamplesOfPart = 500;
  for (const int64_t first_dim : {16, 4, 3}) {  // Rows start on a line, on 16 bytes, or on neither.
    const Model model =
        complete_model({{{.tables = {{"a", 90, first_dim}, {"b", 90, 208}, {"c", 90, 64}}}}});
    const ShardedModel sharded =
        shard_quant_model(model, RandomWeights(model, 1), {{.world_size = 1}}).model;
    Random random(first_dim);
    std::vector<KeyBags> whole = {{"a"}, {"b"}, {"c"}};
    Rows expected;
    for (int part = 0; part < kParts; ++part) {
      std::vector<KeyBags> keys = {{"a"}, {"b"}, {"c"}};
      for (size_t k = 0; k < keys.size(); ++k) {
        for (int sample = 0; sample < kSamplesOfPart; ++sample) {
          std::vector<int64_t>& bag = keys[k].bags.emplace_back(k == 2 ? 1 : random.between(0, 12));
          for (int64_t& id : bag) id = random.between(0, 89);
          whole[k].bags.push_back(bag);
        }
      }
      std::ranges::move(rows_of(sharded.forward(make_batch(keys)).matrices[0].values.view),
                        std::back_inserter(expected));
    }
    EXPECT_TRUE(rows_of(sharded.forward(make_batch(whole)).matrices[0].values.view) == expected)
        << first_dim;
  }
}

TEST(Lookup, OutputsComeInDeclaredOrderWhateverTheTypesAndKeys) {
  const ShardedModel model = load_counting_tables(
      {{"t1", 8, 4}, {"u", 8, 8, {}, Pooling::kMean, DataType::kInt4}, {"t2", 8, 12}},
      {every_layout("t2")[0], every_layout("u")[1], every_layout("t1")[2]});
  std::vector<float> expected = counting(100, 4);
  for (const auto& part : {counting(-200, 8), counting(300, 12)}) {
    expected.insert(expected.end(), part.begin(), part.end());
  }
  for (const Batch& batch : {make_batch({{"t1", {{1}}}, {"u", {{2}}}, {"t2", {{3}}}}),
                             make_batch({{"t2", {{3}}}, {"t1", {{1}}}, {"u", {{2}}}})}) {
    EXPECT_EQ(rows_of(model.forward(batch).matrices.at(0).values.view), Rows{expected});
  }
}

TEST(Lookup, ASumTooLargeForFp16IsInfiniteOnEveryInstructionSet) {
  const ShardedModel model = load_counting_tables({{"t", 8, 1}}, {every_layout("t")[0]})
                                 .select({.dtype = ScalarType::kFloat16});
  const Batch batch =
      make_batch({{"t", {std::vector<int64_t>(655, 1), std::vector<int64_t>(656, 1)}}});
  for (const std::string& name : supported_instruction_sets()) {
    force_instruction_set(name);
    EXPECT_EQ(rows_of(model.forward(batch).at("t").values),
              (Rows{{65504}, {std::numeric_limits<float>::infinity()}}))
        << name;
  }
  force_instruction_set(supported_instruction_sets().front());
}

TEST(Lookup, AFeatureOfTwoTablesGivesTwoOutputs) {
  const Outputs outputs = load_counting_tables({{"t", 8, 4, {"f"}}, {"u", 8, 8, {"f"}}},
                                               {every_layout("t")[0], every_layout("u")[2]})
                              .forward(make_batch({{"f", {{3}}}}));
  EXPECT_EQ(rows_of(outputs.at("f@t").values), Rows{counting(300, 4)});
  EXPECT_EQ(rows_of(outputs.at("ebc/f@u").values), Rows{counting(-300, 8)});
  EXPECT_MENTIONS(refusal([&] { outputs.at("f"); }), "no output 'f'; the nearest is 'f@t'");
}

TEST(Lookup, RequestFeaturesReachEachCandidate) {
  const ShardedModel model = load_counting_tables({{"user", 8, 1}, {"t", 8, 3}},
                                                  {every_layout("user")[2], every_layout("t")[0]});
  const Batch batch =
      broadcast_requests(make_batch({{"user", {{1, 2}, {7}, {4}}}, {"t", {{5}, {6}, {7}}}}),
                         std::vector<std::string>{"user"}, std::vector<int64_t>{2, 0, 1});
  EXPECT_EQ(rows_of(model.forward(batch).matrices.at(0).values.view),
            (Rows{{-300, 500, 501, 502}, {-300, 600, 601, 602}, {-400, 700, 701, 702}}));
  EXPECT_EQ(rows_of(model.select({.expand = false}).forward(batch).at("user").values),
            (Rows{{-300}, {-700}, {-400}}));
}

TEST(Lookup, UnsoundGroupsAndBuffersAreRefused) {
  const ShardedModel model = load_counting_tables({{"t", 8, 4}, {"u", 8, 4}},
                                                  {every_layout("t")[0], every_layout("u")[0]});
  EXPECT_MENTIONS(refusal([&] { model.select({{{"g", {}}}}); }), "output group 'g' is empty");
  EXPECT_MENTIONS(refusal([&] { model.select({{{"g", {"t"}}, {"g", {"u"}}}}); }),
                  "two output groups are named 'g'");
  const Batch uneven = make_batch({{"t", {{1}}}, {"u", {{1}, {2}}}});
  EXPECT_MENTIONS(refusal([&] { model.forward(uneven); }), "needs inverse_indices");
  EXPECT_MENTIONS(refusal([&] { model.select({{{"g", {"t", "u"}}}, false}).forward(uneven); }),
                  "'t' has 1 and 'u' has 2");
  EXPECT_MENTIONS(refusal([&] { model.forward(make_batch({{"t"}, {"u"}, {"t"}})); }),
                  "key 't' twice");

  const Batch batch = make_batch({{"t", {{1}, {2}}}, {"u", {{1}, {2}}}});
  Tensor buffer = Tensor::matrix(ScalarType::kFloat32, 2, 7);
  const auto refused = [&] {
    return refusal([&] { model.forward_into(batch, {&buffer.view, 1}); });
  };
  EXPECT_MENTIONS(refused(), "is fp32 [2, 7] on cpu, but must be fp32 [2, 8]");
  buffer.view.sizes[1] = 8;
  EXPECT_MENTIONS(refused(), "elements overlap");
  EXPECT_MENTIONS(refusal([&] { model.forward_into(batch, {}); }), "0 output buffers given");
}

TEST(Load, AModelLargerThanTheMachineIsRefusedBeforeItIsRead) {
  const float value = 1;
  MemoryWeights weights;
  weights.add("ebc.embedding_bags.t.weight", TensorView{reinterpret_cast<const std::byte*>(&value),
                                                        ScalarType::kFloat32,
                                                        2,
                                                        {int64_t{1} << 50, 4},
                                                        {0, 0}});
  try {
    ShardedModel::load({{{.tables = {{"t", int64_t{1} << 50, 4}}}}}, {}, {{every_layout("t")[0]}},
                       weights);
    ADD_FAILURE() << "it loaded";
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::kUnavailable);
    EXPECT_MENTIONS(error.what(), "shards need 8.00 PiB");
  }
}

}  // namespace
}  // namespace shardwright
