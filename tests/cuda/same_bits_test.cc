// Whichever kernel a call takes, it gives the bits of the CPU's engine.

#include "shardwright/core/batch_ops.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/tests/cuda/gpu_test.h"
#include "shardwright/tests/cuda/tunings.h"

namespace shardwright {
namespace {

class SameBits : public GpuStreamTest {
 protected:
  void expect_same_bits(const Model& model, const Batch& batch,
                        const std::vector<cuda::Tuning>& tunings) {
    const RandomWeights weights(model, 1);
    const Outputs expected = shard_quant_model(model, weights).model.forward(batch);
    const ShardedModel sharded =
        shard_quant_model(model, weights, {.topology = {.compute_device = DeviceType::kCuda}})
            .model;
    for (size_t i = 0; i < tunings.size(); ++i) {
      const cuda::WithTuning with(tunings[i]);
      const Outputs outputs = to_host(sharded.forward(to_gpu(batch, *stream), call), call.stream);
      EXPECT_TRUE(contents(outputs.matrices[0].values.view) ==
                  contents(expected.matrices[0].values.view))
          << "tuning " << i;
    }
  }

  // A table of each type and width.
  static std::vector<TableConfig> tables_of(const std::vector<int64_t>& dims) {
    std::vector<TableConfig> tables;
    for (const DataType type : kDataTypes) {
      for (const int64_t dim : dims) {
        tables.push_back({.name = "t" + std::to_string(tables.size()),
                          .num_embeddings = 50,
                          .embedding_dim = dim,
                          .pooling = tables.size() % 3 == 0 ? Pooling::kMean : Pooling::kSum,
                          .data_type = type,
                          .pooling_factors = {2}});
      }
    }
    return tables;
  }

  // Small calls whose blocks have one bag, a few, and as many as they can.
  const std::vector<cuda::Tuning> small_calls = {
      {.small_call_bags = 65'535, .ids_per_block = 1},
      {.small_call_bags = 65'535},
      {.small_call_bags = 65'535, .ids_per_block = 1 << 20}};
};

TEST_F(SameBits, ForEveryTypeOddWidthsAndEmptyAndVeryLongBags) {
  const Model model = complete_model({{{.tables = tables_of({1, 7, 13, 64, 127, 261})}}});
  Random random(1);
  std::vector<KeyBags> keys;
  for (const TableConfig& table : model.modules[0].tables) {
    KeyBags& key = keys.emplace_back(KeyBags{table.name});
    for (const int length : {0, 1, 2500, 0, 1, 1, 5, 129, 0}) {
      for (int64_t& id : key.bags.emplace_back(length)) id = random.between(-1, 49);
    }
  }
  std::vector<cuda::Tuning> tunings = cuda::every_lookup_kernel();
  tunings.insert(tunings.end(), small_calls.begin(), small_calls.end());
  expect_same_bits(model, make_batch(keys), tunings);
}

TEST_F(SameBits, InASmallCallOfManyBagsOrManyTables) {
  const Model narrow = complete_model({{{.tables = tables_of({3})}}, 300});
  expect_same_bits(narrow, make_random_batch(narrow), small_calls);
  // The most that travel as a kernel's arguments, and more.
  for (const size_t each : {200, 201}) {
    const Model many = complete_model({{{.tables = tables_of(std::vector<int64_t>(each, 5))}}, 2});
    expect_same_bits(many, make_random_batch(many), {{}});
  }
}

}  // namespace
}  // namespace shardwright
