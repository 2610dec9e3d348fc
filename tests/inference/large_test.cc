// Sizes past 32 bits, and long outputs. These take gigabytes; tools/release-check runs them.

#include <gtest/gtest.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/inference/quantize.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/shard.h"
#include "shardwright/tests/support/expect_unsharded.h"

namespace shardwright {
namespace {

TEST(Large, RowsPastTwoToThe31BytesAndElementsSurviveQuantizeAndLookup) {
  constexpr int64_t kRows = 34'000'000;
  const Model model = complete_model({{{.tables = {{"t", kRows, 64}}}}});
  const RandomWeights weights(model, 1);
  const std::filesystem::path path = testing::TempDir() + "/large.safetensors";
  quantize_checkpoint(model, weights, path);
  const Batch batch = make_batch({{"t", {{0}, {31'580'642}, {33'554'432}, {kRows - 1}}}});
  expect_unsharded(model, weights, batch, shard_quant_model(path).model.forward(batch));
  std::filesystem::remove(path);
}

TEST(Large, EveryValueOfWideRowsInALongBatchIsWritten) {
  const Model model = complete_model(
      {{{.tables = {{"a", 128, 1024}, {"b", 128, 1280}, {"c", 128, 4096}}}}, /*batch_size=*/8192});
  const RandomWeights weights(model, 1);
  const Batch batch = make_random_batch(model);
  expect_unsharded(model, weights, batch,
                   shard_quant_model(model, weights, {{.world_size = 3}}).model.forward(batch));
}

}  // namespace
}  // namespace shardwright
