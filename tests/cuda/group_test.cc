// A group with a GPU for each rank: its collectives, and the engine over them.

#include <numeric>
#include <thread>

#include "shardwright/comm/round.h"
#include "shardwright/core/batch_ops.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/tests/cuda/gpu_group.h"
#include "shardwright/tests/cuda/gpu_test.h"
#include "shardwright/tests/support/config_case.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/random_problem.h"

namespace shardwright {
namespace {

using Group = const std::shared_ptr<Communicator>&;
using Values = std::vector<int64_t>;

#define NEEDS_RANKS(count) \
  if (most_gpu_ranks() < (count)) GTEST_SKIP() << "it needs " << (count) << " or more GPUs"

void run(int world_size, const std::function<void(Group)>& body) {
  run_gpu_ranks(world_size, kDefaultTimeout, body);
}

// One rank alone, and up to three.
void run_on_each_size(const std::function<void(Group)>& body) {
  run(1, body);
  if (most_gpu_ranks() > 1) run(std::min(most_gpu_ranks(), 3), body);
}

Values counting(int64_t first, int64_t count) {
  Values values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

// A rank's vectors on its GPU.
class Buffers {
 public:
  Buffers(Group group, int64_t step)
      : stream_(cuda::open_gpu(group->connect_gpu().index).stream()), step_(step) {}

  MutableTensorView add(const Values& values) {
    const Tensor& wide = tensors_.emplace_back(
        cuda::allocate_matrix(ScalarType::kInt64, std::ssize(values), step_, *stream_));
    const MutableTensorView view = wide.view.slice_columns(0, 1);
    cuda::copy_tensor(view_of(values), view, *stream_);
    stream_->synchronize();
    return view;
  }

  Values read(const TensorView& view) const {
    const Tensor copy = cuda::copy_to_host(view, *stream_);
    return {copy.view.as<int64_t>(), copy.view.as<int64_t>() + view.size()};
  }

 private:
  std::shared_ptr<cuda::Stream> stream_;
  int64_t step_;
  std::vector<Tensor> tensors_;
};

TEST(GpuCollectives, MoveUnevenEmptyAndStridedPieces) {
  NEEDS_RANKS(1);
  run_on_each_size([](Group group) {
    const int rank = group->rank();
    const int last = group->world_size() - 1;
    const auto piece = [](int from, int to) {
      return counting(1'000'000 * (10 * from + to),
                      (from + 2 * to + 1) % 3 * (from == 0 ? 20'000 : 5));
    };
    for (const int64_t step : {1, 3}) {
      Buffers gpu(group, step);
      std::vector<TensorView> send;
      std::vector<MutableTensorView> receive;
      std::vector<MutableTensorView> gathered;
      for (int peer = 0; peer <= last; ++peer) {
        send.push_back(gpu.add(piece(rank, peer)));
        receive.push_back(gpu.add(Values(piece(peer, rank).size())));
        gathered.push_back(gpu.add(Values(piece(peer, 0).size())));
      }
      group->all_to_all(send, receive);
      group->all_gather(send[0], gathered);
      for (int peer = 0; peer <= last; ++peer) {
        EXPECT_TRUE(gpu.read(receive[peer]) == piece(peer, rank));
        EXPECT_TRUE(gpu.read(gathered[peer]) == piece(peer, 0));
      }

      const MutableTensorView share = gpu.add(Values(piece(last, rank).size()));
      group->scatter(send, share, last);
      EXPECT_TRUE(gpu.read(share) == piece(last, rank));

      const MutableTensorView values = gpu.add({rank, 7});
      group->broadcast(values, last);
      group->all_reduce(values);
      EXPECT_EQ(gpu.read(values), (Values{last * (last + 1), 7 * (last + 1)}));
      group->all_reduce(gpu.add({}));
      group->barrier();
    }
  });
}

TEST(GpuCollectives, NeedConnectingAndRefuseSizesThatDisagree) {
  NEEDS_RANKS(2);
  run(2, [](Group group) {
    EXPECT_MENTIONS(refusal([&] { group->backend_for({DeviceType::kCuda}); }), "connect_gpu()");
    Buffers gpu(group, 1);
    EXPECT_MENTIONS(refusal([&] { group->all_reduce(gpu.add(Values(2 + group->rank()))); }),
                    "int64 [3] on cuda");
    group->barrier();
  });
}

TEST(GpuCollectives, ARankThatFallsSilentIsAnErrorAndNotTheEnd) {
  NEEDS_RANKS(2);
  const std::chrono::milliseconds timeout = shortest_safe_timeout();
  run_gpu_ranks(2, timeout, [&](Group group) {
    Buffers gpu(group, 1);
    const MutableTensorView values = gpu.add({1});
    if (group->rank() == 1) return std::this_thread::sleep_for(timeout + timeout / 2);
    try {
      Round(*group, "test")
          .exchange("data", std::vector<Bytes>(2), std::vector<MutableBytes>{{}, bytes_of(values)},
                    values.device);
      ADD_FAILURE() << "there was no error";
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::kUnavailable);
      EXPECT_MENTIONS(error.what(), "did not answer");
    }
    EXPECT_EQ(gpu.read(gpu.add({5})), Values{5});  // The GPU is not stuck.
  });
}

ShardedModel shard_over(Group group, const Model& model, const WeightSource& weights,
                        const ShardingPlan& plan, ShardOptions options = {}) {
  options.topology.compute_device = DeviceType::kCuda;
  options.sharding_plan = plan;
  options.runtime.threads = 1;
  options.runtime.group.communicator = group;
  return shard_quant_model(model, weights, options).model;
}

std::shared_ptr<cuda::Stream> stream_of(const ShardedModel& model) {
  return cuda::open_gpu(model.output_device({}).index).new_stream();
}

class CaseInAGpuGroup : public testing::TestWithParam<std::string> {};

TEST_P(CaseInAGpuGroup, HasItsOutcome) {
  const int world_size = std::max(world_size_of_case(GetParam()), 1);
  NEEDS_RANKS(world_size);
  run(world_size, [](Group group) {
    for (const Serving serving : {Serving::kPerRank, Serving::kSameBatch}) {
      expect_outcome_of_case(GetParam(), [&](ConfigCase& one) {
        const ShardingPlan plan = choose_plan(one.model, one.options);
        one.options.topology.memory_bytes.clear();
        one.options.topology.serving = serving;
        if (serving == Serving::kSameBatch) one.options.runtime.group.source_rank = 0;
        const ShardedModel model = shard_over(group, one.model, *one.weights, plan, one.options);
        const auto stream = stream_of(model);
        const Outputs outputs = model.select(one.spec).forward(
            group->rank() == 1 ? one.batch : to_gpu(one.batch, *stream), {stream->handle()});
        expect_unsharded_on_gpu(one.model, *one.weights, one.batch, plan, outputs,
                                stream->handle());
        return outputs.skipped_ids;
      });
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Configs, CaseInAGpuGroup, testing::ValuesIn(case_names()),
                         [](const auto& test) { return test.param; });

TEST(GpuGroup, NoPlanChangesTheAnswer) {
  NEEDS_RANKS(1);
  run(std::min(most_gpu_ranks(), 3), [](Group group) {
    for (int seed = 0; seed < 40; ++seed) {
      SCOPED_TRACE("seed " + std::to_string(seed));
      Random shared(seed);
      Model model = draw_model(shared);
      model.batch_size = 10;
      const RandomWeights weights(model, seed);
      const ShardingPlan plan = draw_plan(model, group->world_size(), shared);
      const bool same_batch = shared.chance(0.4);
      ShardOptions options{{.serving = same_batch ? Serving::kSameBatch : Serving::kPerRank}};
      if (shared.chance(0.5))
        options.runtime.group.least_buffer_bytes = 0;  // Then batches are cut.
      if (shared.chance(0.5)) options.runtime.group.source_rank = group->world_size() - 1;
      options.runtime.gpu.defer_errors = shared.chance(0.5);

      Random random = shared.fork(same_batch ? 0 : group->rank());
      const ShardedModel sharded =
          shard_over(group, model, weights, plan, options).select(draw_outputs(model, random));
      const auto stream = stream_of(sharded);
      const Batch batch = draw_batch(model, random);
      const Outputs outputs = sharded.forward(to_gpu(batch, *stream), {stream->handle()});
      expect_unsharded_on_gpu(model, weights, batch, plan, outputs, stream->handle());
    }
  });
}

class TwoGpuRanks : public testing::Test {
 protected:
  void SetUp() override { NEEDS_RANKS(2); }

  static Batch batch_with(int64_t id) {
    return make_batch({{"a", {{id, 70}}}, {"b", {{3}}}, {"c", {{}}}});
  }

  const Model model = three_tables();
  const RandomWeights weights{model, 1};
  const ShardingPlan plan = plan_of_three(ShardingType::kRowWise, {0, 1});
};

TEST_F(TwoGpuRanks, ARequestIsThreeCollectivesAndABadOneFailsAlone) {
  run(2, [&](Group group) {
    const ShardedModel sharded = shard_over(group, model, weights, plan);
    for (const Batch& bad : {batch_with(100), make_batch({{"a", {{1}}}})}) {
      const Traffic before = group->traffic();
      if (group->rank() == 1) {
        EXPECT_MENTIONS(refusal([&] { sharded.forward(bad); }), "table '");
      } else {
        expect_unsharded_on_gpu(model, weights, batch_with(5), plan,
                                sharded.forward(batch_with(5)));
      }
      EXPECT_EQ(group->traffic().rounds - before.rounds, 1);
      EXPECT_EQ(group->traffic().collectives - before.collectives, 3);
    }
  });
}

TEST_F(TwoGpuRanks, AFrontEndIsServedInHalfTheBytesIfItAsks) {
  run(2, [&](Group group) {
    const ShardingPlan remote = plan_of_three(ShardingType::kTableWise, {1});
    const Batch batch = make_random_batch(model);
    for (const ScalarType wire : {ScalarType::kFloat32, ScalarType::kBFloat16}) {
      const ShardedModel sharded = shard_over(group, model, weights, remote,
                                              {.topology = {.serving = Serving::kFrontEnd},
                                               .runtime = {.group = {.wire_dtype = wire}}});
      if (group->rank() == 1) {
        sharded.serve();
        continue;
      }
      const int64_t before = group->traffic().bytes_received;
      const Outputs outputs = to_host(sharded.forward(batch));
      EXPECT_NEAR(group->traffic().bytes_received - before, 64 * 45 * element_bytes(wire), 200);
      const Outputs expected =
          shard_quant_model(model, weights).model.select({.dtype = wire}).forward(batch);
      for (int64_t i = 0; i < 64 * 45; ++i) {
        ASSERT_EQ(float_at(outputs.matrices[0].values.view, i / 45, i % 45),
                  float_at(expected.matrices[0].values.view, i / 45, i % 45));
      }
      sharded.stop();
    }
  });
}

TEST_F(TwoGpuRanks, UnderSameBatchNoIdsTravelAndADifferenceIsNoticed) {
  run(2, [&](Group group) {
    const ShardedModel sharded =
        shard_over(group, model, weights, plan, {{.serving = Serving::kSameBatch}});
    // Each shard gets as many ids from either batch.
    EXPECT_MENTIONS(refusal([&] { sharded.forward(batch_with(1 + group->rank())); }),
                    "different batches or outputs");
    const std::vector<size_t> order =
        group->rank() == 0 ? std::vector<size_t>{0, 1, 2} : std::vector<size_t>{2, 0, 1};
    const int64_t before = group->traffic().collectives;
    expect_unsharded_on_gpu(model, weights, batch_with(1), plan,
                            sharded.forward(permute_keys(batch_with(1), order)));
    EXPECT_EQ(group->traffic().collectives - before, 2);
  });
}

}  // namespace
}  // namespace shardwright
