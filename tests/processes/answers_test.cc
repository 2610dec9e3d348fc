// Across processes, every case and every random problem has the unsharded answer.

#include <cmath>
#include <thread>

#include "shardwright/core/batch_shape.h"
#include "shardwright/inference/verify.h"
#include "shardwright/tests/processes/small_model.h"
#include "shardwright/tests/support/config_case.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/random_problem.h"
#include "shardwright/tests/support/test_group.h"

namespace shardwright {
namespace {

class CaseAcrossProcesses : public testing::TestWithParam<std::string> {};

TEST_P(CaseAcrossProcesses, HasItsOutcome) {
  // A case that is refused while it is being read has no ranks, and still gets a process.
  run_ranks(Backend::kSharedMemory, std::max(world_size_of_case(GetParam()), 1), [](TestRank& me) {
    for (const Serving serving : {Serving::kPerRank, Serving::kSameBatch}) {
      expect_outcome_of_case(GetParam(), [&](ConfigCase& one) {
        // The case's memory is for its own way of serving, so the plan is made for that.
        one.options.sharding_plan = choose_plan(one.model, one.options);
        one.options.topology.memory_bytes.clear();
        one.options.topology.serving = serving;
        one.options.runtime.group = {me.communicator};
        if (serving == Serving::kSameBatch)
          one.options.runtime.group.source_rank = me.world_size - 1;
        const ShardResult sharded = shard_quant_model(one.model, *one.weights, one.options);
        const Outputs outputs = sharded.model.select(one.spec).forward(one.batch);
        expect_unsharded(one.model, *one.weights, one.batch, outputs,
                         reordered_tables(one.model, sharded.plan));
        return outputs.skipped_ids;
      });
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Configs, CaseAcrossProcesses, testing::ValuesIn(case_names()),
                         [](const auto& test) { return test.param; });

struct Problem {
  Model model;
  RandomWeights weights;
  ShardOptions options;
};

// The same on every rank.
Problem draw_problem(const TestRank& me, int seed, Random& random) {
  Model model = draw_model(random);
  model.batch_size = 1;
  Problem problem{model, RandomWeights(model, seed)};
  ShardOptions& options = problem.options;
  options.sharding_plan = draw_plan(model, me.world_size, random);
  options.topology.serving = random.chance(0.3) ? Serving::kSameBatch : Serving::kPerRank;
  options.runtime.executor = backwards_executor(static_cast<int>(random.between(1, 5)));
  options.runtime.group.communicator = me.communicator;
  if (random.chance(0.5)) options.runtime.group.source_rank = random.between(0, me.world_size - 1);
  if (random.chance(0.3)) options.runtime.group.least_buffer_bytes = 0;  // Then batches are cut.
  return problem;
}

ON_EACH_BACKEND(Answers);

TEST_P(Answers, NoPlanOrWayOfServingChangesThem) {
  const int seeds = GetParam() == Backend::kThreads ? 100 : 15;
  for (int world_size = 1; world_size <= 4; ++world_size) {
    run(world_size, [&](TestRank& me) {
      int cut_batches = 0;
      for (int seed = 1000 * world_size; seed < 1000 * world_size + seeds; ++seed) {
        SCOPED_TRACE("seed " + std::to_string(seed));
        Random random(seed);
        const auto [model, weights, options] = draw_problem(me, seed, random);
        const bool reads = options.runtime.group.reads_weights();
        const ShardResult sharded =
            shard_quant_model(model, reads ? weights : no_weights(), options);
        // Otherwise each rank has its own batches, and its own choice of outputs.
        if (options.topology.serving == Serving::kPerRank) random = random.fork(me.rank);
        const ShardedModel selected = sharded.model.select(draw_outputs(model, random));
        for (int call = 0; call < 2; ++call) {
          const Batch batch = draw_batch(model, random);
          const int64_t rounds = me->traffic().rounds;
          expect_unsharded(model, weights, batch, selected.forward(batch),
                           reordered_tables(model, sharded.plan));
          cut_batches += me->traffic().rounds > rounds + 1 ? 1 : 0;
        }
      }
      EXPECT_EQ(cut_batches > 0, world_size > 1);
    });
  }
}

TEST_P(Answers, ABatchOfNoneOnAllRanksOrOnOneIsServed) {
  run(3, [](TestRank& me) {
    const SmallModel small(me);
    const ShardedModel model = small.load();
    const SmallModel::Bags three = {{1, 89}, {}, {45}};
    small.expect_right(model, SmallModel::batch({}));
    small.expect_right(model, SmallModel::batch(me.rank == 1 ? SmallModel::Bags() : three));
    small.expect_right(model, SmallModel::batch(three));
  });
}

// Responses of 600 bags are written in place where memory is shared.
TEST_P(Answers, EachOfSeveralCallersGetsItsOwn) {
  for (const Serving serving : {Serving::kPerRank, Serving::kFrontEnd}) {
    run(3, [&](TestRank& me) {
      const SmallModel small(me, serving);
      const ShardedModel model = small.load();
      if (serving == Serving::kFrontEnd && me.rank != 0) return model.serve();
      std::vector<std::jthread> callers(4);
      for (int caller = 0; caller < std::ssize(callers); ++caller) {
        callers[caller] = std::jthread([&, random = Random(me.rank * 10 + caller)]() mutable {
          for (int call = 0; call < 12; ++call) {
            SmallModel::Bags bags(random.chance(0.3) ? 600 : random.between(1, 5));
            for (std::vector<int64_t>& bag : bags)
              bag = {random.between(0, 89), random.between(0, 89)};
            small.expect_right(model, SmallModel::batch(bags));
          }
        });
      }
      callers.clear();
      model.stop();
    });
  }
}

TEST_P(Answers, ANarrowWireOnlyRoundsThem) {
  run(3, [](TestRank& me) {
    int64_t rounded = 0;
    for (int seed = 0; seed < 30; ++seed) {
      SCOPED_TRACE("seed " + std::to_string(seed));
      Random random(seed);
      auto [model, weights, options] = draw_problem(me, seed, random);
      const Batch batch = draw_batch(model, random);
      const Outputs exact = shard_quant_model(model, weights, options).model.forward(batch);
      options.runtime.group.wire_dtype =
          seed % 2 == 0 ? ScalarType::kFloat16 : ScalarType::kBFloat16;
      const Outputs narrow = shard_quant_model(model, weights, options).model.forward(batch);
      const Reference reference(model, weights, batch);
      for (const ModelOutput& output : reference.outputs()) {
        const ReferenceOutput expected = reference.compute(output);
        const TensorView a = exact.at(output.full_name).values;
        const TensorView b = narrow.at(output.full_name).values;
        // Each part is rounded once, and the parts' sizes add up to at most 1e5 bounds. The last
        // term is for fp16's subnormals.
        const double unit = seed % 2 == 0 ? 0x1p-11 : 0x1p-8;
        for (int64_t i = 0; i < a.size(); ++i) {
          const double error = std::abs(float_at(a, i / a.columns(), i % a.columns()) -
                                        float_at(b, i / a.columns(), i % a.columns()));
          ASSERT_LE(error, expected.values[i].bound * 1e5 * unit + 3 * 0x1p-25) << output.full_name;
          rounded += error > 0 ? 1 : 0;
        }
      }
    }
    EXPECT_GT(rounded, 0);
  });
}

}  // namespace
}  // namespace shardwright
