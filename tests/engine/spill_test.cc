// Shards that spill or are mapped, in every way of serving.

#include "shardwright/core/batch_ops.h"
#include "shardwright/inference/quantize.h"
#include "shardwright/inference/verify.h"
#include "shardwright/tests/support/edited_weights.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/random_problem.h"
#include "shardwright/tests/support/scratch_folder.h"
#include "tests/engine/ways.h"

namespace shardwright {
namespace {

class Spilled : public testing::TestWithParam<Way> {
 protected:
  static bool on_cpu() { return GetParam().device == DeviceType::kCpu; }

  const ScratchFolder folder;
  const std::filesystem::path path = folder / "model";
};

INSTANTIATE_TEST_SUITE_P(, Spilled, testing::ValuesIn(every_way()),
                         testing::PrintToStringParamName());

TEST_P(Spilled, GivesTheUnshardedAnswerBeforeAndAfterAnUpdate) {
  for (int seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    Model model = draw_model(random);
    model.batch_size = 2;
    const ShardingPlan plan =
        with_spill(model, draw_plan(model, kRanks, random), GetParam().device, random);
    const FloatRows update = draw_rows(model, 20, random);
    const EditedWeights before(model, seed);
    EditedWeights after(model, seed);
    after.edit(update);
    quantize_checkpoint(model, before, path, {.split = seed % 3 == 0, .threads = 1});
    run_processes(GetParam(), [&](int rank, ShardOptions options) {
      options.sharding_plan = plan;
      options.runtime.files.mmap = on_cpu() && seed % 2 == 0;
      if (!on_cpu() && GetParam().is_group() && seed % 2 == 0)
        options.runtime.group.source_rank = 1;
      const ShardedModel sharded = shard_quant_model(path, options).model;
      Random own = random.fork(GetParam().serving == Serving::kPerRank ? rank : 0);
      const auto expect = [&](const WeightSource& weights) {
        if (rank >= GetParam().callers()) return;
        const Batch batch = draw_batch(model, own);
        expect_unsharded(model, weights, batch, to_host(sharded.forward(batch)),
                         reordered_tables(model, plan));
      };
      for (int call = 0; call < 3; ++call) expect(before);
      if (rank == 0) sharded.update_rows(update.name(), view_of(update.ids), update.rows());
      expect(after);
      sharded.stop();
    });
  }
}

TEST_P(Spilled, ReloadsAndTellsEveryRankOfAFailedRead) {
  const Model model = complete_model({{{.tables = {{"t", 4000, 64}}}}});
  const ShardingPlan plan{
      {{"ebc", "t", ShardingType::kTableWise, {1}, {}, {{spill_of(GetParam().device), 20'000}}}},
      kRanks};
  const RandomWeights next(model, 2);
  quantize_checkpoint(model, RandomWeights(model, 1), path);
  quantize_checkpoint(model, next, folder / "next");
  const Batch first = make_batch({{"t", {{0, 1}}}});
  run_processes(GetParam(), [&](int rank, ShardOptions options) {
    options.sharding_plan = plan;
    const ShardedModel sharded = shard_quant_model(path, options).model;
    const auto take_turn = [&](const Batch& batch) {
      const Outputs outputs = to_host(sharded.forward(batch));
      expect_unsharded(model, next, batch, outputs);
    };
    sharded.reload(folder / "next");
    if (rank >= GetParam().callers()) return sharded.stop();
    take_turn(first);
    if (on_cpu()) {
      if (rank == 0) std::filesystem::resize_file(folder / "next", 100'000);
      const Batch last = make_batch({{"t", {{3999}}}});
      EXPECT_MENTIONS(outage([&] { take_turn(last); }), "table 't' in 'ebc': cannot read");
      take_turn(first);
    }
    sharded.stop();
  });
}

}  // namespace
}  // namespace shardwright
