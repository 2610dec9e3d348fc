// How a call on GPUs meets its caller: errors, streams and graphs.

#include "shardwright/core/batch_ops.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/tests/cuda/gpu_test.h"
#include "shardwright/tests/cuda/graph_capture.h"
#include "shardwright/tests/cuda/tunings.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright {
namespace {

using Ids = std::vector<int64_t>;

class Calls : public GpuStreamTest {
 protected:
  ShardedModel shard(const ShardingPlan& plan, const RuntimeOptions& runtime = {}) const {
    return shard_quant_model(model, weights, on_gpus(plan, {.runtime = runtime})).model;
  }

  // Each is wrong in a way that, on a GPU, only a kernel can see.
  static std::vector<Batch> bad_batches() {
    std::vector<Batch> batches = {with_id(100), with_id(-2), with_id(INT64_MAX)};
    const auto spoil = [&](const auto& change) { change(batches.emplace_back(with_id(0))); };
    for (const Ids& lengths :
         {Ids{1, 1, 0, 2, 2, 0}, Ids{1, 1, 0, 2, 2, 900}, Ids{1, 1, -1, 3, 2, 1}}) {
      spoil([&](Batch& batch) { batch.lengths = batch.own(lengths); });
    }
    for (const Ids& offsets : {Ids{1, 2, 3, 3, 5, 7, 8}, Ids{0, 1, 2, 1, 4, 6, 7}}) {
      spoil([&](Batch& batch) {
        batch.lengths.reset();
        batch.offsets = batch.own(offsets);
      });
    }
    spoil([](Batch& batch) { batch.offsets = batch.own(Ids{0, 2, 2, 2, 4, 6, 7}); });
    spoil([](Batch& batch) {
      batch.inverse_indices =
          TensorView::matrix(batch.own(Ids{0, 1, 0, 1 << 30, 1, 0}).data, ScalarType::kInt64, 3, 2);
    });
    return batches;
  }

  const Model model = three_tables();
  const RandomWeights weights{model, 1};
  const ShardingPlan one_rank = plan_of_three(ShardingType::kTableWise, {0});
  const std::vector<ShardingPlan> plans = {one_rank, plan_of_three(ShardingType::kTableWise, {1}),
                                           plan_of_three(ShardingType::kRowWise, {1, 0, 2}),
                                           plan_of_three(ShardingType::kColumnWise, {0, 0}),
                                           plan_of_three(ShardingType::kReplicated, {1, 2})};
};

TEST_F(Calls, ABadBatchGetsTheCpusErrorAndTheNextIsServed) {
  const ShardedModel on_cpu = shard_quant_model(model, weights).model;
  for (const ShardingPlan& plan : plans) {
    const ShardedModel sharded = shard(plan);
    for (const Batch& batch : bad_batches()) {
      const std::string expected = refusal([&] { on_cpu.forward(batch); });
      ASSERT_NE(expected.front(), '<');
      EXPECT_EQ(refusal([&] { sharded.forward(to_gpu(batch, *stream), call); }), expected);
      EXPECT_EQ(refusal([&] { sharded.forward(batch, call); }), expected);
    }
    expect_unsharded_on_gpu(model, weights, with_id(7), plan, sharded.forward(with_id(7), call),
                            call.stream);
  }
}

TEST_F(Calls, EveryKernelFindsTheSameFaults) {
  const ShardedModel on_cpu = shard_quant_model(model, weights).model;
  const ShardedModel sharded = shard(one_rank);
  for (const cuda::Tuning& forced : cuda::every_lookup_kernel()) {
    const cuda::WithTuning with(forced);
    for (const Batch& batch : bad_batches()) {
      EXPECT_EQ(refusal([&] { sharded.forward(to_gpu(batch, *stream), call); }),
                refusal([&] { on_cpu.forward(batch); }));
    }
  }
}

TEST_F(Calls, DeferredErrorsWaitToBeAskedFor) {
  for (const ShardingPlan& plan : plans) {
    const ShardedModel sharded = shard(plan, {.gpu = {.defer_errors = true}});
    for (const Batch& batch : bad_batches()) {
      sharded.forward(to_gpu(batch, *stream), call);
      sharded.forward(to_gpu(with_id(0), *stream), call);
      EXPECT_MENTIONS(refusal([&] { sharded.check_deferred(); }), "in an earlier batch");
      EXPECT_EQ(sharded.check_deferred(), 0);
    }
    sharded.select({.groups = {{"g", {"b"}}}}).forward(with_id(123), call);
    EXPECT_MENTIONS(
        refusal([&] { sharded.check_deferred(); }),
        "feature 'b', bag 1: id 123 is outside table 'b' in 'ebc', whose ids are 0 to 99");
  }
}

TEST_F(Calls, DeferredSkipsAreCountedOnce) {
  for (const ShardingPlan& plan : plans) {
    const ShardedModel sharded =
        shard(plan, {.bad_ids = BadIds::kSkip, .gpu = {.defer_errors = true}});
    for (const int calls : {2, 0, 3}) {
      for (int i = 0; i < calls; ++i) sharded.forward(with_id(100), call);
      EXPECT_EQ(sharded.check_deferred(), calls);
    }
  }
}

TEST_F(Calls, AGraphReplaysWithNewIdsLengthsAndErrors) {
  // Row-wise shards on one rank, and a shared bag, take every kernel that a graph can have.
  const ShardingPlan plan = plan_of_three(ShardingType::kRowWise, {0, 0});
  const ShardedModel sharded = shard(plan);
  const auto request = [](const std::vector<Ids>& a, int64_t id) {
    const std::vector<std::string> shared = {"b"};
    return broadcast_requests(make_batch({{"a", a}, {"b", {{3, id}}}, {"c", {{1}, {2}}}}), shared,
                              Ids{2});
  };
  const Batch batch = to_gpu(request({{4, 5}, {6}}, 7), *stream);
  const Outputs outputs = sharded.forward(batch, call);
  const std::function<void()> replay = cuda::capture_graph(
      *stream, [&] { sharded.forward_into(batch, {&outputs.matrices[0].values.view, 1}, call); });
  const auto replay_with = [&](const Batch& next) {
    for (const auto& [to, from] :
         {std::pair{batch.values, next.values}, {*batch.lengths, *next.lengths}}) {
      stream->upload(const_cast<std::byte*>(to.data), from.data, from.size_bytes());
    }
    replay();
  };

  for (const Batch& next : {request({{}, {90, 0, 51}}, 60), request({{1}, {-1, 2}}, 0)}) {
    replay_with(next);
    expect_unsharded_on_gpu(model, weights, next, plan, outputs, call.stream);
    EXPECT_EQ(sharded.check_deferred(), 0);
  }
  replay_with(request({{4, 5}, {6}}, 100));
  EXPECT_MENTIONS(refusal([&] { sharded.check_deferred(); }), "id 100 is outside table 'b'");
}

TEST_F(Calls, WhatAGraphCannotHoldIsRefused) {
  const Batch batch = to_gpu(with_id(0), *stream);
  const ShardedModel alone = shard(one_rank);
  const ShardedModel spread = shard(plans[1]);
  const Outputs outputs = alone.forward(batch, call);
  const std::span buffers(&outputs.matrices[0].values.view, 1);
  Model sequences = model;
  sequences.modules[0].kind = ModuleKind::kSequence;
  sequences.modules[0].tables[1].pooling = Pooling::kNone;
  sequences = complete_model(sequences);
  const ShardedModel unpooled =
      shard_quant_model(sequences, RandomWeights(sequences, 1), on_gpus(one_rank)).model;

  const auto captured = [&](const std::function<void()>& body) {
    return refusal([&] { cuda::capture_graph(*stream, body); });
  };
  EXPECT_MENTIONS(captured([&] { alone.forward(batch, call); }), "capture forward_into()");
  EXPECT_MENTIONS(captured([&] { alone.forward_into(with_id(0), buffers, call); }),
                  "unless all its tensors are on the GPU");
  EXPECT_MENTIONS(captured([&] { spread.forward_into(batch, buffers, call); }),
                  "rank 1 has a shard that rank 0 lacks");
  EXPECT_MENTIONS(captured([&] { unpooled.forward(batch, call); }), "a sequence output");
}

TEST_F(Calls, TensorsOnTheWrongDeviceAreRefused) {
  const ShardedModel sharded = shard(one_rank);
  Batch batch = to_gpu(with_id(0), *stream);
  const Tensor on_host = Tensor::matrix(ScalarType::kFloat32, 2, 45);
  EXPECT_MENTIONS(refusal([&] { sharded.forward_into(batch, {&on_host.view, 1}, call); }),
                  "is fp32 [2, 45] on cpu, but must be fp32 [2, 45] on cuda:0");
  EXPECT_MENTIONS(refusal([&] { shard_quant_model(model, weights).model.forward(batch); }),
                  "the batch's values is on cuda, but must be on the cpu");
  batch.values.device.index = 1;
  EXPECT_MENTIONS(refusal([&] { sharded.forward(batch, call); }), "on cuda:1 and on cuda:0");
  batch.lengths->device.index = 1;
  EXPECT_MENTIONS(refusal([&] { sharded.forward(batch, call); }),
                  "the batch is on cuda:1, but must be on the cpu or where the model is: cuda:0");
}

TEST_F(Calls, OutputsComeFromTheCallersAllocator) {
  std::vector<std::byte*> allocated;
  call.allocate = [&](ScalarType type, int64_t rows, int64_t columns) {
    Tensor tensor = cuda::allocate_matrix(type, rows, columns, *stream);
    allocated.push_back(tensor.view.data);
    return tensor;
  };
  const Outputs outputs = shard(one_rank).forward(with_id(0), call);
  EXPECT_EQ(allocated, std::vector{outputs.matrices[0].values.view.data});
  expect_unsharded_on_gpu(model, weights, with_id(0), one_rank, outputs, call.stream);
}

}  // namespace
}  // namespace shardwright
