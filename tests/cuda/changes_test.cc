// Updates, reloads and stats with ranks on GPUs.

#include "shardwright/core/batch_ops.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/tests/cuda/gpu_group.h"
#include "shardwright/tests/cuda/gpu_test.h"
#include "shardwright/tests/cuda/graph_capture.h"
#include "shardwright/tests/cuda/tunings.h"
#include "shardwright/tests/support/edited_weights.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/random_problem.h"

namespace shardwright {
namespace {

class GpuChanges : public GpuStreamTest {
 protected:
  ShardedModel shard(const ShardingPlan& chosen, const RuntimeOptions& runtime = {}) const {
    return shard_quant_model(model, weights, on_gpus(chosen, {.runtime = runtime})).model;
  }

  const Model model = three_tables();
  EditedWeights weights{model, 1};
  const EditedWeights newer{model, 2};
  const ShardingPlan plan = plan_of_three(ShardingType::kRowWise, {0, 0});
  const FloatRows update{list_tables(model)[2], {2}, {1, 2, 3, 4, 5}};
};

// Changes a random model three times. In a group, rank 0 asks and the others follow.
void change_at_random(int seed, int ranks, const std::shared_ptr<Communicator>& group) {
  SCOPED_TRACE("seed " + std::to_string(seed));
  Random random(seed);
  const Model model = draw_model(random);
  EditedWeights weights(model, seed);
  ShardingPlan plan = draw_plan(model, ranks, random);
  plan.world_size = ranks;
  const ShardedModel sharded =
      shard_quant_model(model, weights, on_gpus(plan, {.runtime = {.group = {group}}})).model;
  const bool asks = !group || group->rank() == 0;
  for (int step = 0; step < 3; ++step) {
    if (random.chance(0.3)) {
      weights = EditedWeights(model, random.bits());
      plan = draw_plan(model, ranks, random);
      if (asks) sharded.reload(weights, plan);
    } else {
      const FloatRows update = draw_rows(model, 40, random);
      const int64_t pruned_ids = weights.edit(update);
      const std::shared_ptr<cuda::Stream> stream = cuda::open_gpu(0).new_stream();
      Batch owner;
      const TensorView rows = seed % 2 == 0 ? update.rows() : to_gpu(update.rows(), owner, *stream);
      if (asks) {
        EXPECT_EQ(sharded.update_rows(update.name(), view_of(update.ids), rows).pruned_ids,
                  pruned_ids);
      }
    }
    const Batch batch = draw_batch(model, random);
    expect_unsharded_on_gpu(model, weights, batch, plan, sharded.forward(batch));
  }
  if (group) return;
  EXPECT_TRUE(
      contents_of(*sharded.weights()) ==
      contents_of(*shard_quant_model(model, weights, {.sharding_plan = plan}).model.weights()));
}

TEST_F(GpuChanges, GiveTheBytesAndAnswersOfLoadingAfresh) {
  for (int seed = 0; seed < 30; ++seed) change_at_random(seed, 1 + seed % 3, nullptr);
}

TEST_F(GpuChanges, ReachEveryRankOfAGroup) {
  run_gpu_ranks(2, kDefaultTimeout, [](const std::shared_ptr<Communicator>& group) {
    for (int seed = 0; seed < 10; ++seed) change_at_random(seed, 2, group);
  });
}

TEST_F(GpuChanges, CallsThatAreStillQueuedKeepTheirVersionAndTheirErrors) {
  const ShardedModel sharded = shard(plan, {.gpu = {.defer_errors = true}});
  const EditedWeights original = weights;
  const Outputs first = sharded.forward(with_id(7), call);
  sharded.update_rows("c", view_of(update.ids), update.rows());
  weights.edit(update);
  const Outputs second = sharded.forward(with_id(7), call);
  sharded.forward(with_id(100), call);
  sharded.reload(newer);
  expect_unsharded_on_gpu(model, original, with_id(7), plan, first, call.stream);
  expect_unsharded_on_gpu(model, weights, with_id(7), plan, second, call.stream);
  EXPECT_MENTIONS(refusal([&] { sharded.check_deferred(); }), "id 100 is outside");
}

TEST_F(GpuChanges, AGraphSeesUpdatesAndIsRefusedAfterAReload) {
  const ShardedModel sharded = shard(plan);
  const Batch batch = to_gpu(with_id(7), *stream);
  const Outputs outputs = sharded.forward(batch, call);
  const auto capture = [&] {
    return cuda::capture_graph(
        *stream, [&] { sharded.forward_into(batch, {&outputs.matrices[0].values.view, 1}, call); });
  };
  const std::function<void()> replay = capture();
  sharded.update_rows("c", view_of(update.ids), update.rows());
  weights.edit(update);
  replay();  // Still queued when the reload comes.
  sharded.reload(newer);
  expect_unsharded_on_gpu(model, weights, with_id(7), plan, outputs, call.stream);
  EXPECT_EQ(sharded.check_deferred(), 0);

  for (int reloads = 0; reloads < 2; ++reloads) {
    replay();  // The emulated GPU would stop the test if this read the old shards.
    EXPECT_MENTIONS(refusal([&] { sharded.check_deferred(); }), "replayed after a reload");
    sharded.reload(newer);
  }
  capture()();
  expect_unsharded_on_gpu(model, newer, with_id(7), plan, outputs, call.stream);
  EXPECT_EQ(sharded.check_deferred(), 0);
}

TEST_F(GpuChanges, AGraphOfAnyKernelOutlivesItsSelectionAndIsRefusedAfterAReload) {
  const ShardingPlan whole = plan_of_three(ShardingType::kTableWise, {0});
  const Batch batch = to_gpu(with_id(7), *stream);
  std::vector<cuda::Tuning> tunings = cuda::every_lookup_kernel();
  tunings.emplace_back();  // A small call.
  for (const cuda::Tuning& tuning : tunings) {
    const cuda::WithTuning with(tuning);
    const ShardedModel sharded = shard(whole);
    const Outputs outputs = sharded.forward(with_id(8), call);
    std::optional<ShardedModel> selection = sharded.select({});
    const std::function<void()> replay = cuda::capture_graph(*stream, [&] {
      selection->forward_into(batch, {&outputs.matrices[0].values.view, 1}, call);
    });
    selection.reset();
    replay();
    expect_unsharded_on_gpu(model, weights, with_id(7), whole, outputs, call.stream);
    sharded.reload(newer);
    replay();
    EXPECT_MENTIONS(refusal([&] { sharded.check_deferred(); }), "replayed after a reload");
  }
}

TEST_F(GpuChanges, ACallThatAMeetingCutsIntoCountsItsSkippedIdsOnce) {
  run_gpu_ranks(2, kDefaultTimeout, [&](const std::shared_ptr<Communicator>& group) {
    const ShardedModel sharded =
        shard(plan_of_three(ShardingType::kRowWise, {0, 1}),
              {.bad_ids = BadIds::kSkip, .group = {group}, .gpu = {.defer_errors = true}});
    sharded.forward(with_id(100));
    if (group->rank() == 0) sharded.update_rows("c", view_of(update.ids), update.rows());
    sharded.forward(with_id(100));
    EXPECT_EQ(sharded.check_deferred(), 2);
  });
}

TEST_F(GpuChanges, StatsSayWhichRequestsOnlyTheGpuSaw) {
  const ShardedModel sharded = shard(plan, {.bad_ids = BadIds::kSkip});
  sharded.forward(with_id(7), call);
  sharded.forward(to_gpu(with_id(100), *stream), call);
  sharded.forward(to_gpu(with_id(7), *stream), call);
  const ServingStats stats = sharded.stats();
  EXPECT_EQ(stats.requests, 3);
  EXPECT_EQ(stats.uncounted_requests, 1);
  EXPECT_EQ(stats.tables[0].ids, 6);
  EXPECT_EQ(stats.tables[0].skipped_ids, 0);
  EXPECT_EQ(stats.tables[1].skipped_ids, 1);
}

}  // namespace
}  // namespace shardwright
