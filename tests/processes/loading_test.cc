// Each rank gets its own shards and no more, and only once all agree on what they are loading.

#include <atomic>

#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/quantize.h"
#include "shardwright/tests/processes/small_model.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

// Counts the bytes that are read, and may overwrite the first value of one row of each tensor.
class WatchedWeights final : public WeightSource {
 public:
  explicit WatchedWeights(const WeightSource& inner, int64_t row = -1, float value = 0)
      : inner_(inner), row_(row), value_(value) {}

  std::string origin() const override { return inner_.origin(); }
  std::vector<std::string> names() const override { return inner_.names(); }
  std::optional<TensorInfo> find(const std::string& name) const override {
    return inner_.find(name);
  }
  void read_rows(const std::string& name, int64_t begin, int64_t count,
                 std::byte* out) const override {
    inner_.read_rows(name, begin, count, out);
    const int64_t dim = find(name)->shape[1];
    bytes_read += count * dim * 4;
    if (row_ >= begin && row_ < begin + count)
      reinterpret_cast<float*>(out)[(row_ - begin) * dim] = value_;
  }

  mutable std::atomic<int64_t> bytes_read = 0;

 private:
  const WeightSource& inner_;
  int64_t row_;
  float value_;
};

ON_EACH_BACKEND(Loading);

TEST_P(Loading, ARankReadsOrIsSentOnlyItsOwnShards) {
  run(3, [](TestRank& me) {
    constexpr int64_t kRows = 150'000;
    constexpr int64_t kFloatBytes = kRows * 64 * 4;
    const Model model = complete_model({{{.tables = {{"a", kRows, 64}, {"b", kRows, 64}}}}});
    const RandomWeights weights(model, 1);
    ShardOptions options{
        .sharding_plan = ShardingPlan{{{"ebc", "a", ShardingType::kTableWise, {0}},
                                       {"ebc", "b", ShardingType::kRowWise, {0, 1, 2}}}},
        .runtime = {.threads = 2, .group = {me.communicator}}};
    const Batch batch = make_batch({{"a", {{0}, {kRows - 1}}}, {"b", {{50'000}, {kRows - 1}}}});
    const WatchedWeights watched(weights);
    expect_unsharded(model, weights, batch,
                     shard_quant_model(model, watched, options).model.forward(batch));
    const int64_t own_bytes = kFloatBytes / 3 + (me.rank == 0 ? kFloatBytes : 0);
    EXPECT_GE(watched.bytes_read, own_bytes);
    EXPECT_LE(watched.bytes_read, own_bytes + (1 << 20) + 8192);  // Two chunks, and the sample.

    options.runtime.group.source_rank = 1;
    const Traffic before = me->traffic();
    const ShardedModel sharded =
        shard_quant_model(model, me.rank == 1 ? weights : no_weights(), options).model;
    const int64_t headers = 2 * 120 * (me->traffic().collectives - before.collectives);
    const int64_t received = me->traffic().bytes_received - before.bytes_received;
    EXPECT_LE(received, (me.rank == 1 ? 0 : sharded.rank_bytes()[me.rank]) + headers);
    expect_unsharded(model, weights, batch, sharded.forward(batch));
  });
}

TEST_P(Loading, AllRanksReportWhatTheyDisagreeOn) {
  run(3, [](TestRank& me) {
    const auto expect = [&](const std::string& message,
                            const std::function<void(SmallModel&)>& change) {
      SmallModel small(me);
      if (me.rank == 2) change(small);
      EXPECT_MENTIONS(refusal([&] { small.load(); }), message);
    };
    expect("ranks 0 and 2 were given different models",
           [](SmallModel& s) { s.model.modules[0].tables[0].pooling = Pooling::kMean; });
    expect("ranks 0 and 2 were given different plans",
           [](SmallModel& s) { s.options.sharding_plan->tables[0].ranks = {0}; });
    expect("ranks 0 and 2 were given different options",
           [](SmallModel& s) { s.options.topology.serving = Serving::kSameBatch; });
    expect("ranks 0 and 2 were given different options",
           [](SmallModel& s) { s.options.runtime.group.source_rank = 2; });
    expect("ranks 0 and 2 were given different weights",
           [](SmallModel& s) { s.weights = RandomWeights(s.model, 8); });
    expect("the world size is 4, but the group has 3 ranks",
           [](SmallModel& s) { s.options.topology.world_size = 4; });
    expect("the source rank is 3, but the ranks are 0 to 2",
           [](SmallModel& s) { s.options.runtime.group.source_rank = 3; });
    const SmallModel small(me);
    small.expect_right(small.load(), SmallModel::batch({{1}}));
  });
}

TEST_P(Loading, ABadRowOnOneRankFailsAll) {
  run(3, [](TestRank& me) {
    SmallModel small(me);
    const WatchedWeights broken(small.weights, 2, std::numeric_limits<float>::quiet_NaN());
    const WeightSource& own =
        me.rank == 1 ? static_cast<const WeightSource&>(broken) : small.weights;
    EXPECT_MENTIONS(refusal([&] { shard_quant_model(small.model, own, small.options); }), "row 2");
    small.options.runtime.group.source_rank = 1;
    EXPECT_MENTIONS(refusal([&] { shard_quant_model(small.model, own, small.options); }), "row 2");
  });
}

TEST_P(Loading, AProgressCallbackThatThrowsCancelsItOnAll) {
  run(3, [](TestRank& me) {
    SmallModel small(me);
    if (me.rank == 2)
      small.options.runtime.load_progress = [](int64_t, int64_t) { refuse("cancelled"); };
    EXPECT_MENTIONS(refusal([&] { small.load(); }), "cancelled");
    small.options.runtime.group.source_rank = 0;
    EXPECT_MENTIONS(refusal([&] { small.load(); }), "cancelled");
  });
}

TEST_P(Loading, TheStoredDigestTellsCheckpointsApartByAnyRow) {
  const ScratchFolder folder;
  SmallModel made({});
  made.model.modules[0].tables[0].data_type = DataType::kInt4;
  quantize_checkpoint(made.model, made.weights, folder / "first", {.threads = 1});
  quantize_checkpoint(made.model, made.weights, folder / "again", {.threads = 3});
  quantize_checkpoint(made.model, WatchedWeights(made.weights, 2, 9),
                      folder / "other");  // Not a sampled row.
  run(3, [&](TestRank& me) {
    SmallModel small(me);
    const auto load = [&](const char* on_rank_1) {
      return shard_quant_model(folder / (me.rank == 1 ? on_rank_1 : "first"), small.options).model;
    };
    EXPECT_MENTIONS(refusal([&] { load("other"); }), "ranks 0 and 1 were given different weights");
    EXPECT_MENTIONS(refusal([&] { load("missing"); }), "missing");
    const Batch batch = SmallModel::batch({{2}});
    expect_unsharded(made.model, made.weights, batch, load("again").forward(batch));

    // Only the source needs the file, and tells the others the model, or the types that it leaves
    // open.
    small.options.runtime.group.source_rank = 2;
    expect_unsharded(made.model, made.weights, batch, load("missing").forward(batch));
    const ShardResult mixed = me.rank == 2
                                  ? shard_quant_model(small.model, folder / "first", small.options)
                                  : shard_quant_model(small.model, no_weights(), small.options);
    expect_unsharded(made.model, made.weights, batch, mixed.model.forward(batch));
  });
}

}  // namespace
}  // namespace shardwright
