// What a call asks of its GPUs, as the emulated ones count it.

#include "shardwright/core/error.h"
#include "shardwright/core/footprint.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/tests/cuda/emulated_gpu.h"
#include "shardwright/tests/cuda/gpu_test.h"
#include "shardwright/tests/cuda/tunings.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright {
namespace {

std::string unavailable(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kUnavailable) return error.what();
  }
  return "";
}

class Costs : public testing::Test {
 protected:
  void TearDown() override {
    cuda::limit_emulated_memory(2, int64_t{1} << 30);
    cuda::lose_peer_copies(2, false);
  }

  ShardedModel shard(const ShardingPlan& plan, bool defer_errors) const {
    return shard_quant_model(model, weights,
                             on_gpus(plan, {.runtime = {.gpu = {{}, defer_errors}}}))
        .model;
  }

  // By GPU, for one call with a batch on the first.
  std::vector<cuda::EmulatedCounters> count_call(const ShardedModel& sharded,
                                                 const ShardingPlan& plan,
                                                 const Batch& batch) const {
    const Batch on_gpu = to_gpu(batch, *cuda::open_gpu(0).stream());
    std::vector<cuda::EmulatedCounters> counters(cuda::gpu_count());
    for (int gpu = 0; gpu < cuda::gpu_count(); ++gpu) cuda::take_counters(gpu);
    const Outputs outputs = sharded.forward(on_gpu);
    for (int gpu = 0; gpu < cuda::gpu_count(); ++gpu) counters[gpu] = cuda::take_counters(gpu);
    expect_unsharded_on_gpu(model, weights, batch, plan, outputs);
    return counters;
  }

  Batch batch_of(int64_t samples) const {
    Model sized = model;
    sized.batch_size = samples;
    return make_random_batch(sized);
  }

  const Model model = three_tables();
  const RandomWeights weights{model, 1};
};

TEST_F(Costs, ASmallCallIsOneLaunchAndNothingElse) {
  const ShardingPlan plan = plan_of_three(ShardingType::kColumnWise, {0, 0});
  const Batch batch = to_gpu(batch_of(64), *cuda::open_gpu(0).stream());
  for (const bool defer : {true, false}) {
    const ShardedModel sharded = shard(plan, defer);
    const Tensor out =
        cuda::allocate_matrix(ScalarType::kFloat32, 64, 45, *cuda::open_gpu(0).stream());
    cuda::take_counters(0);
    sharded.forward_into(batch, {&out.view, 1});
    const cuda::EmulatedCounters home = cuda::take_counters(0);
    EXPECT_EQ(home.launches_of<cuda::SmallCallKernel>(), 1);
    EXPECT_EQ(home.launches, 1);
    EXPECT_EQ(home.allocations, 0);
    EXPECT_EQ(home.transfers, 0);
    EXPECT_EQ(home.host_waits, defer ? 0 : 1);
  }
}

TEST_F(Costs, ALargeCallTakesAScanAndTheKernelThatSuitsEachTable) {
  std::vector<TableConfig> tables = model.modules[0].tables;
  tables[1].pooling_factors = {200};
  tables.push_back({.name = "d",
                    .num_embeddings = 9,
                    .embedding_dim = 4,
                    .is_weighted = true,
                    .pooling_factors = {4}});
  const Model mixed = complete_model({{{.tables = tables}}, 64});
  const cuda::WithTuning with({.small_call_bags = 4 * 64 - 1});
  const ShardedModel sharded =
      shard_quant_model(mixed, RandomWeights(mixed, 1),
                        {.topology = {.compute_device = DeviceType::kCuda}})
          .model;
  const Batch batch = to_gpu(make_random_batch(mixed), *cuda::open_gpu(0).stream());
  cuda::take_counters(0);
  sharded.forward(batch);
  const cuda::EmulatedCounters home = cuda::take_counters(0);
  EXPECT_EQ(home.launches_of<cuda::PlainBagsKernel>(), 1);
  EXPECT_EQ(home.launches_of<cuda::LongBagsKernel>(), 1);
  EXPECT_EQ(home.launches_of<cuda::OneIdBagsKernel>(), 1);
  EXPECT_EQ(home.launches_of<cuda::LookupKernel>(), 1);
  EXPECT_EQ(home.launches, 5);
  EXPECT_EQ(home.transfers, 1);
  EXPECT_EQ(home.host_waits, 1);
}

TEST_F(Costs, AKernelThatIsAskedForTakesEveryPlainTable) {
  const ShardingPlan plan = plan_of_three(ShardingType::kTableWise, {0});
  const ShardedModel sharded = shard(plan, false);
  for (const cuda::Tuning& forced : cuda::every_lookup_kernel()) {
    const cuda::WithTuning with(forced);
    const cuda::EmulatedCounters home = count_call(sharded, plan, batch_of(64))[0];
    std::vector<int64_t> expected(4);
    expected[static_cast<size_t>(*forced.kernel)] = 1;
    EXPECT_EQ(
        (std::vector{
            home.launches_of<cuda::LookupKernel>(), home.launches_of<cuda::PlainBagsKernel>(),
            home.launches_of<cuda::OneIdBagsKernel>(), home.launches_of<cuda::LongBagsKernel>()}),
        expected);
  }
}

TEST_F(Costs, MessageBuffersAreReused) {
  const ShardingPlan plan = plan_of_three(ShardingType::kRowWise, {0, 1});
  const ShardedModel sharded = shard(plan, false);
  for (const bool is_first : {true, false}) {
    const std::vector<cuda::EmulatedCounters> counters = count_call(sharded, plan, batch_of(64));
    for (const int gpu : {0, 1}) EXPECT_EQ(counters[gpu].lasting_bytes > 0, is_first);
  }
}

TEST_F(Costs, GpusWhoseCopiesAreLostAreRefusedAtLoad) {
  cuda::lose_peer_copies(2, true);
  EXPECT_MENTIONS(
      unavailable([&] { shard(plan_of_three(ShardingType::kRowWise, {0, 1, 2}), false); }),
      "a copy from cuda:0 to cuda:2 reported success, but did not arrive");
}

TEST_F(Costs, LoadingLeavesTheDefaultStreamAlone) {
  const std::shared_ptr<cuda::Stream> requests = cuda::open_gpu(0).stream();
  const Tensor word = cuda::copy_to_gpu(view_of(std::vector<int64_t>{1}), *requests);
  requests->synchronize();
  cuda::copy_tensor(view_of(std::vector<int64_t>{2}), word.view, *requests);  // Only queued.
  const Tensor seen = Tensor::vector(ScalarType::kInt64, 1);
  cuda::copy_anywhere(word.view, seen.view);
  EXPECT_EQ(index_at(seen.view, 0), 1);
}

TEST_F(Costs, SeveralGpusTakeOneLookupEachAndOneWaitAndGetOnlyTheirOwnIds) {
  const ShardingPlan plan = plan_of_three(ShardingType::kRowWise, {0, 1, 2, 3});
  const Batch batch = batch_of(64);
  const std::vector<cuda::EmulatedCounters> counters = count_call(shard(plan, true), plan, batch);
  for (int gpu = 0; gpu < 4; ++gpu) {
    EXPECT_EQ(counters[gpu].launches_of<cuda::LongBagsKernel>(), 1);
    EXPECT_EQ(counters[gpu].host_waits, gpu == 0 ? 1 : 0);
    if (gpu == 0) continue;
    int64_t owned = 0;
    for (int64_t i = 0; i < batch.values.rows(); ++i)
      owned += index_at(batch.values, i) / 25 == gpu;
    const int64_t bytes = 3 * 65 * 8 + owned * 4;  // Offsets and ids, before padding.
    EXPECT_GE(counters[gpu].bytes_from_peers, bytes);
    EXPECT_LE(counters[gpu].bytes_from_peers, bytes + 3 * 4);
  }
}

TEST_F(Costs, AReplicaAtHomeLeavesTheOthersAlone) {
  const ShardingPlan plan = plan_of_three(ShardingType::kReplicated, {1, 0});
  const std::vector<cuda::EmulatedCounters> counters =
      count_call(shard(plan, true), plan, batch_of(64));
  EXPECT_EQ(counters[0].host_waits, 0);
  EXPECT_EQ(counters[1].launches, 0);
}

TEST_F(Costs, ALargeBatchRunsInPiecesThatFitThePlannedBuffers) {
  const ShardingPlan plan = plan_of_three(ShardingType::kTableWise, {1});
  const ShardedModel sharded = shard(plan, false);
  const int64_t planned =
      rank_footprints(model, sharded.topology(), place_plan(model, sharded.topology(), plan))[1]
          .buffer_bytes;
  const cuda::EmulatedCounters peer = count_call(sharded, plan, batch_of(64 * 30))[1];
  EXPECT_GE(peer.launches, 8);
  // The count leaves out the list of tasks, and the alignment of the three allocations.
  EXPECT_LE(peer.lasting_bytes + peer.peak_stream_bytes,
            planned + 3 * (sizeof(cuda::LookupTask) + 8) + 3 * 16);
}

TEST_F(Costs, APeerThatRunsOutOfMemoryFailsOneCall) {
  const ShardingPlan plan = plan_of_three(ShardingType::kColumnWise, {1, 2});
  const ShardedModel sharded = shard(plan, false);
  cuda::limit_emulated_memory(2, 1000);
  // Rank 1 is by then at work on the home's memory, which must outlast that.
  EXPECT_MENTIONS(unavailable([&] { sharded.forward(batch_of(64)); }), "cuda:2: cannot allocate");
  EXPECT_MENTIONS(unavailable([&] { shard(plan, false); }),
                  "on cuda:2, which has 1000 B available");
  TearDown();
  count_call(sharded, plan, batch_of(64));
}

}  // namespace
}  // namespace shardwright
