// Shards that spill to the host. tests/engine has them in every way of serving.

#include "shardwright/core/batch_ops.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/tests/cuda/gpu_test.h"
#include "shardwright/tests/cuda/graph_capture.h"
#include "shardwright/tests/support/edited_weights.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/random_problem.h"

namespace shardwright {
namespace {

class HostSpill : public GpuStreamTest {
 protected:
  ShardResult shard(const GpuOptions& gpu = {}) const {
    return shard_quant_model(model, weights,
                             {.topology = {.compute_device = DeviceType::kCuda,
                                           .memory_bytes = {40'000},
                                           .spill = Spill::kHost},
                              .runtime = {.gpu = gpu}});
  }

  const Model model = complete_model(
      {{{.tables =
             {{.name = "t", .num_embeddings = 5000, .embedding_dim = 28, .pooling_factors = {4}}}}},
       32});
  EditedWeights weights{model, 1};
};

TEST_F(HostSpill, GivesTheUnshardedAnswerUnderAnyPlanWhileRowsComeAndGo) {
  for (int seed = 0; seed < 15; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const Model drawn = draw_model(random);
    const ShardingPlan plan =
        with_spill(drawn, draw_plan(drawn, 2, random), DeviceType::kCuda, random);
    EditedWeights edited(drawn, seed);
    const ShardedModel sharded = shard_quant_model(drawn, edited, on_gpus(plan)).model;
    for (int step = 0; step < 5; ++step) {
      const Batch batch = draw_batch(drawn, random);
      expect_unsharded_on_gpu(drawn, edited, batch, plan, sharded.forward(batch));
      const FloatRows rows = draw_rows(drawn, 30, random);
      edited.edit(rows);
      sharded.update_rows(rows.name(), view_of(rows.ids), rows.rows());
    }
  }
}

TEST_F(HostSpill, TheCacheLearnsThePopularRows) {
  const ShardedModel sharded = shard().model;
  EXPECT_LE(sharded.stats().bytes, 40'000);
  EXPECT_EQ(sharded.stats().tables[0].spilled_bytes, 5000 * 32);
  const Batch first = make_batch({{"t", {{1, 2}, {-1, 3}}}});
  sharded.forward(first);
  EXPECT_EQ(sharded.stats().tables[0].cache_misses, 3);
  sharded.forward(first);
  EXPECT_EQ(sharded.stats().tables[0].cache_hits, 3);

  ServingStats warm;
  for (uint64_t seed = 0; seed < 250; ++seed) {
    if (seed == 200) warm = sharded.stats();
    sharded.forward(make_random_batch(model, {seed}));
  }
  // It has room for a fifth of the rows. The most popular fifth gets 84% of the ids.
  EXPECT_GT(sharded.stats().since(warm).tables[0].hit_rate(), 0.75);
}

TEST_F(HostSpill, CallsOnSeveralStreamsNeverReadASlotThatIsBeingFilled) {
  const auto [sharded, plan] = shard({.defer_errors = true});
  const std::shared_ptr<cuda::Stream> other = stream->gpu().new_stream();
  std::vector<Outputs> outputs(60);
  const auto handle_of = [&](uint64_t seed) { return (seed % 2 == 0 ? stream : other)->handle(); };
  for (uint64_t seed = 0; seed < 60; ++seed)
    outputs[seed] = sharded.forward(make_random_batch(model, {seed}), {handle_of(seed)});
  for (uint64_t seed = 60; seed-- > 0;) {
    expect_unsharded_on_gpu(model, weights, make_random_batch(model, {seed}), plan, outputs[seed],
                            handle_of(seed));
  }
}

TEST_F(HostSpill, AReloadFitsInMemoryThatTheCacheFills) {
  const auto [sharded, plan] = shard();
  const int64_t bytes = sharded.stats().bytes;
  const Batch batch = make_random_batch(model, {1});
  const auto expect_full_cache = [&](const WeightSource& source) {
    EXPECT_EQ(sharded.stats().bytes, bytes);
    for (int i = 0; i < 8; ++i) sharded.forward(batch);
    const ServingStats warm = sharded.stats();
    expect_unsharded_on_gpu(model, source, batch, plan, sharded.forward(batch));
    EXPECT_EQ(sharded.stats().since(warm).tables[0].hit_rate(), 1);
  };
  const EditedWeights next(model, 2);
  const auto stop = [&](int64_t /*done*/, int64_t /*total*/) {
    EXPECT_LT(sharded.stats().bytes, bytes);
    expect_unsharded_on_gpu(model, weights, batch, plan, sharded.forward(batch));
    refuse("stopped");
  };
  EXPECT_EQ(refusal([&] { sharded.reload(next, {}, stop); }), "stopped");
  expect_full_cache(weights);
  sharded.reload(next);
  expect_full_cache(next);
}

TEST_F(HostSpill, ACallCannotBeCaptured) {
  const ShardedModel sharded = shard().model;
  const Batch batch = to_gpu(make_batch({{"t", {{1}}}}), *stream);
  const Outputs outputs = sharded.forward(batch, call);
  const auto into = [&] {
    sharded.forward_into(batch, {&outputs.matrices[0].values.view, 1}, call);
  };
  EXPECT_MENTIONS(refusal([&] { cuda::capture_graph(*stream, into); }),
                  "if shards spill to the host");
}

}  // namespace
}  // namespace shardwright
