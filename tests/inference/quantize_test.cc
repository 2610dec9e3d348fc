#include "shardwright/inference/quantize.h"

#include <cmath>
#include <fstream>
#include <limits>

#include <gtest/gtest.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/choose_types.h"
#include "shardwright/inference/memory_weights.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/shard.h"
#include "shardwright/quant/row_codec.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/random_problem.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

constexpr const char* kWeight = "ebc.embedding_bags.t.weight";

std::filesystem::path scratch(const char* name) {
  static const ScratchFolder folder;
  return folder / name;
}

Model one_table(int64_t rows, int64_t dim, std::optional<DataType> type = {}) {
  return complete_model({{{.tables = {{"t", rows, dim, {}, Pooling::kSum, type}}}}});
}

MemoryWeights float_weights(const std::vector<float>& values, int64_t dim) {
  MemoryWeights weights;
  weights.add(kWeight,
              contiguous_copy(TensorView::matrix(view_of(values).data, ScalarType::kFloat32,
                                                 std::ssize(values) / dim, dim)));
  return weights;
}

TEST(Quantize, EitherFormServesAsTheFloatCheckpointDoes) {
  for (int seed = 0; seed < 40 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Model model = draw_model(random);
    const RandomWeights weights(model, seed);
    const bool split = seed % 2 == 0;
    quantize_checkpoint(model, weights, scratch("first"), {.split = split});
    const Batch batch = draw_batch(model, random);
    const ShardOptions options{.sharding_plan = draw_plan(model, 3, random)};
    expect_unsharded(model, weights, batch,
                     shard_quant_model(scratch("first"), options).model.forward(batch));

    // From one form to the other is the same as straight from floats.
    quantize_checkpoint(model, SafetensorsFile(scratch("first")), scratch("second"),
                        {.split = !split});
    quantize_checkpoint(model, weights, scratch("direct"), {.split = !split});
    EXPECT_TRUE(contents_of(scratch("second")) == contents_of(scratch("direct")));
  }
}

TEST(Quantize, TablesOfManyChunksGiveTheSameFileAndAnswersOnAnyThreads) {
  const Model model = one_table(20'001, 33, DataType::kInt4);
  const RandomWeights weights(model, 1);
  const QuantizeReport one = quantize_checkpoint(model, weights, scratch("one"), {.threads = 1});
  const QuantizeReport four = quantize_checkpoint(model, weights, scratch("four"), {.threads = 4});
  EXPECT_TRUE(contents_of(scratch("one")) == contents_of(scratch("four")));
  EXPECT_EQ(one.tables[0].relative_rms_error, four.tables[0].relative_rms_error);

  std::vector<std::vector<int64_t>> bags(20'001);
  for (int64_t id = 0; id < 20'001; ++id) bags[id] = {id};
  const Batch batch = make_batch({{"t", bags}});
  const ShardOptions options{
      .sharding_plan = {{{{"ebc", "t", ShardingType::kRowWise, {2, 0, 1}}}}}};
  expect_unsharded(model, weights, batch,
                   shard_quant_model(scratch("four"), options).model.forward(batch));
}

TEST(Quantize, CopiesOtherTensorsAndMetadataButNotKernelBookkeeping) {
  const std::vector<float> values = {1, 2, 3, 4};
  SafetensorsWriter writer(scratch("float"),
                           {TensorSpec::of(kWeight, ScalarType::kFloat32, {2, 2}),
                            TensorSpec::of("dense.bias", ScalarType::kFloat32, {1, 2, 2}),
                            TensorSpec::of("ebc.tbes.0.D_offsets", ScalarType::kFloat32, {4})},
                           {{"format", "pt"}});
  for (const char* name : {kWeight, "dense.bias", "ebc.tbes.0.D_offsets"}) {
    writer.append(name, std::as_bytes(std::span(values)));
  }
  writer.commit();
  const SafetensorsFile input(scratch("float"));
  quantize_checkpoint(one_table(2, 2), input, scratch("quantized"),
                      {.topology = {.world_size = 3}});

  const SafetensorsFile output(scratch("quantized"));
  EXPECT_EQ(output.tensors().size(), 2U);
  EXPECT_EQ(output.spec("dense.bias"), input.spec("dense.bias"));
  std::vector<float> copied(4);
  output.read_bytes("dense.bias", 0, std::as_writable_bytes(std::span(copied)));
  EXPECT_EQ(copied, values);
  EXPECT_EQ(output.metadata().at("format"), "pt");
  EXPECT_EQ(stored_config(output)->model, one_table(2, 2, DataType::kInt8));
  EXPECT_EQ(stored_config(output)->topology.world_size, 3);
  EXPECT_MENTIONS(refusal([&] { quantize_checkpoint(one_table(2, 2), input, scratch("float")); }),
                  "float");
}

TEST(Quantize, ABadRowIsNamedAndTheEarlierFileSurvives) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  std::ofstream(scratch("kept")) << "earlier";
  const auto refused = [](const std::vector<float>& values, DataType type) {
    return refusal([&] {
      quantize_checkpoint(one_table(2, 2, type), float_weights(values, 2), scratch("kept"));
    });
  };
  EXPECT_MENTIONS(refused({0, 1, 2, std::nanf("")}, DataType::kInt8),
                  "table 't' in 'ebc': row 1 has nan in column 1");
  EXPECT_MENTIONS(refused({-kInfinity, 1, 2, 3}, DataType::kFp32), "row 0 has -inf in column 0");
  EXPECT_MENTIONS(refused({0, 1, -70000, 2}, DataType::kInt8), "row 1 spans -70000 to 2");
  EXPECT_MENTIONS(refused({0, 1e6, 1, 2}, DataType::kInt4), "row 0 spans 0 to 1000000");
  EXPECT_MENTIONS(refused({0, 1, 2, 65520}, DataType::kFp16), "row 1 spans 2 to 65520");
  EXPECT_EQ(contents_of(scratch("kept")), "earlier");
}

TEST(Quantize, StridedWeightsGiveTheBytesOfAContiguousCopy) {
  std::vector<float> values(64);
  RandomWeights(one_table(8, 8), 3)
      .read_rows(kWeight, 0, 8, reinterpret_cast<std::byte*>(values.data()));
  const TensorView whole = TensorView::matrix(view_of(values).data, ScalarType::kFloat32, 8, 8);
  TensorView transposed = whole;
  transposed.strides = {1, 8};
  for (const TensorView& view : {whole.slice_columns(2, 4), transposed}) {
    std::vector<float> packed;
    packed.reserve(view.size());
    for (int64_t i = 0; i < view.size(); ++i) {
      packed.push_back(float_at(view, i / view.columns(), i % view.columns()));
    }
    MemoryWeights strided;
    strided.add(kWeight, view);
    const Model model = one_table(8, view.columns());
    quantize_checkpoint(model, strided, scratch("strided"));
    quantize_checkpoint(model, float_weights(packed, view.columns()), scratch("packed"));
    EXPECT_TRUE(contents_of(scratch("strided")) == contents_of(scratch("packed")));
  }
}

TEST(Quantize, FloatsInMemoryServeUnderEveryCutAndNameABadRowInALaterChunk) {
  constexpr int64_t kRows = 9001;
  constexpr int64_t kDim = 33;
  const Model model = one_table(kRows, kDim, DataType::kInt4);
  const RandomWeights expected(model, 1);
  std::vector<float> values(kRows * kDim);
  expected.read_rows(kWeight, 0, kRows, reinterpret_cast<std::byte*>(values.data()));
  std::vector<std::vector<int64_t>> bags(kRows);
  for (int64_t id = 0; id < kRows; ++id) bags[id] = {id};
  const Batch batch = make_batch({{"t", bags}});
  const MemoryWeights good = float_weights(values, kDim);
  values[8000 * kDim + 5] = std::nanf("");
  const MemoryWeights bad = float_weights(values, kDim);

  for (const ShardingType type :
       {ShardingType::kReplicated, ShardingType::kRowWise, ShardingType::kColumnWise}) {
    const ShardOptions options{.sharding_plan = {{{{"ebc", "t", type, {2, 0, 1}}}}}};
    expect_unsharded(model, expected, batch,
                     shard_quant_model(model, good, options).model.forward(batch));
    EXPECT_MENTIONS(refusal([&] { shard_quant_model(model, bad, options); }),
                    "row 8000 has nan in column 5");
  }
}

TEST(Quantize, MaxErrorPicksTheSmallestTypeWithinIt) {
  constexpr int64_t kRows = 50;
  constexpr int64_t kDim = 37;
  const RandomWeights weights(one_table(kRows, kDim), 5);
  const auto chosen = [&](const WeightSource& source, const Model& model, double max_error) {
    return choose_data_types(model, source, max_error, *backwards_executor(1))
        .modules[0]
        .tables[0]
        .type();
  };
  for (size_t i = 0; i + 1 < kDataTypes.size(); ++i) {
    const DataType type = kDataTypes[i];
    double errors = 0;
    double squares = 0;
    std::vector<float> row(kDim);
    std::vector<std::byte> stored(row_bytes(type, kDim));
    for (int64_t r = 0; r < kRows; ++r) {
      weights.read_rows(kWeight, r, 1, reinterpret_cast<std::byte*>(row.data()));
      ASSERT_TRUE(quantize_row(type, row, stored.data()));
      const RowScale scale = read_scale(type, stored.data());
      for (int64_t c = 0; c < kDim; ++c) {
        errors += std::pow(
            read_code(type, stored.data(), c) * double{scale.scale} + scale.bias - row[c], 2);
        squares += std::pow(row[c], 2);
      }
    }
    const double error = std::sqrt(errors / squares);
    EXPECT_EQ(chosen(weights, one_table(kRows, kDim), error * 1.001), type);
    EXPECT_EQ(chosen(weights, one_table(kRows, kDim), error * 0.999), kDataTypes[i + 1]);
    const QuantizeReport report =
        quantize_checkpoint(one_table(kRows, kDim, type), weights, scratch("q"));
    EXPECT_NEAR(*report.tables[0].relative_rms_error, error, error * 1e-3);
  }
  EXPECT_EQ(chosen(float_weights({-1e6, 1, 2, 3}, 4), one_table(1, 4), 1), DataType::kFp32);
  // Two FP16 values take 4 bytes, and two INT2 codes with their scale and bias 5.
  EXPECT_EQ(chosen(float_weights({1, 2}, 2), one_table(1, 2), 1), DataType::kFp16);
}

TEST(Quantize, ColumnShardsKeepTheRangeOfTheWholeRow) {
  // With a range of its own, the second half would not be exact.
  const std::vector<float> row = {0, 1, 2, 3, 100, 101, 102, 255};
  const ShardOptions options{
      .sharding_plan = {{{{"ebc", "t", ShardingType::kColumnWise, {0, 1}}}}}};
  const Outputs outputs = shard_quant_model(one_table(1, 8), float_weights(row, 8), options)
                              .model.forward(make_batch({{"t", {{0}}}}));
  const float* values = outputs.at("t").values.as<float>();
  EXPECT_EQ(std::vector(values, values + 8), row);
}

TEST(Quantize, Int4ColumnShardsTakeTheirStatedBytesAndAreSavedWhole) {
  const Model model = one_table(10, 16, DataType::kInt4);
  const RandomWeights weights(model, 1);
  const auto [sharded, plan] = shard_quant_model(
      model, weights, {.sharding_plan = {{{{"ebc", "t", ShardingType::kColumnWise, {0, 1}}}}}});
  EXPECT_TRUE((plan.tables[0].shards == std::vector<Block>{{0, 0, 10, 8}, {0, 8, 10, 8}}));
  // 10 rows of 4 + 4 bytes, up to a cache line.
  EXPECT_EQ(sharded.rank_bytes(), (std::vector<int64_t>{128, 128}));
  quantize_checkpoint(model, *sharded.weights(), scratch("saved"));
  quantize_checkpoint(model, weights, scratch("direct"));
  EXPECT_TRUE(contents_of(scratch("saved")) == contents_of(scratch("direct")));
}

TEST(Checkpoint, ATypeThatTheBytesLeaveOpenMustBeStated) {
  const Model int4 = one_table(4, 8, DataType::kInt4);
  const ShardedModel source = shard_quant_model(int4, RandomWeights(int4, 1)).model;
  const std::string message =
      refusal([&] { shard_quant_model(one_table(4, 8), *source.weights()); });
  EXPECT_MENTIONS(message, "could be INT2 or INT4 or INT8 or FP16; state the table's data_type");

  // The metadata settles it, and must not be contradicted.
  quantize_checkpoint(int4, *source.weights(), scratch("int4"));
  EXPECT_EQ(shard_quant_model(one_table(4, 8), scratch("int4")).model.model(), int4);
  EXPECT_MENTIONS(
      refusal([] { shard_quant_model(one_table(4, 8, DataType::kInt8), scratch("int4")); }),
      "the config has data_type INT8, but the metadata");
  EXPECT_MENTIONS(refusal([] { shard_quant_model(one_table(4, 7), scratch("int4")); }),
                  "the config has embedding_dim 7, but the metadata");
}

TEST(Checkpoint, TensorsThatDoNotFitTheConfigAreNamed) {
  const auto refused = [](const Model& model, const WeightSource& weights) {
    return refusal([&] { shard_quant_model(model, weights); });
  };
  MemoryWeights weights = float_weights({1, 2, 3, 4, 5, 6}, 3);
  EXPECT_MENTIONS(refused(one_table(3, 2), weights),
                  "is fp32 [2, 3], but the config needs fp32, fp16 or bf16 [3, 2]");
  Model renamed = one_table(2, 3);
  renamed.modules[0].path = "sparse.ebc";
  EXPECT_MENTIONS(refused(renamed, weights), "the nearest is 'ebc.embedding_bags.t.weight'");

  const std::vector<int32_t> map = {1, -1, 2};
  weights.add("ebc.embedding_bags.t.index_remapping", view_of(map));
  EXPECT_MENTIONS(refused(one_table(2, 3), weights), "does not state num_embeddings_post_pruning");
  Model pruned = one_table(3, 3);
  pruned.modules[0].tables[0].num_embeddings_post_pruning = 2;
  EXPECT_MENTIONS(refused(pruned, weights), "sends id 2 to row 2, but rows are 0 to 1");

  std::vector<uint8_t> rows(2 * 80);
  rows[80 + 3] = 0x7e;  // Row 1's bias is NaN.
  MemoryWeights quantized;
  quantized.add(kWeight, TensorView::matrix(view_of(rows).data, ScalarType::kUInt8, 2, 80));
  EXPECT_MENTIONS(refused(one_table(2, 64), quantized),
                  "row 1 of the state_dict has NaN or infinity");
  EXPECT_MENTIONS(refused(one_table(2, 128, DataType::kInt8), quantized),
                  "144 bytes wide; data_type INT4 would fit");
}

}  // namespace
}  // namespace shardwright
