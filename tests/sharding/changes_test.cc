// Updates, reloads and stats in one process.

#include <atomic>
#include <cmath>
#include <numeric>
#include <thread>

#include <gtest/gtest.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/core/phase_fair_mutex.h"
#include "shardwright/inference/quantize.h"
#include "shardwright/inference/shard.h"
#include "shardwright/tests/support/edited_weights.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/random_problem.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

using Ids = std::vector<int64_t>;

TEST(Changes, GiveTheBytesAndAnswersOfLoadingAfresh) {
  int64_t pruned_ids = 0;
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const Model model = draw_model(random);
    const int ranks = static_cast<int>(random.between(1, 4));
    EditedWeights weights(model, seed);
    const ShardOptions options{.topology = {.world_size = ranks},
                               .sharding_plan = draw_plan(model, ranks, random),
                               .runtime = {.threads = 1}};
    const ShardedModel sharded = shard_quant_model(model, weights, options).model;
    const ShardedModel selected = sharded.select(draw_outputs(model, random));
    for (int step = 1; step <= 5; ++step) {
      if (random.chance(0.25)) {
        weights = EditedWeights(model, random.bits());
        EXPECT_EQ(selected.reload(weights, draw_plan(model, ranks, random)).version, step);
      } else {
        const FloatRows update = draw_rows(model, 40, random);
        const ChangeReport report =
            sharded.update_rows(update.name(), view_of(update.ids), update.rows());
        EXPECT_EQ(report.version, step);
        EXPECT_EQ(report.pruned_ids, weights.edit(update));
        pruned_ids += report.pruned_ids;
      }
      const Batch batch = draw_batch(model, random);
      expect_unsharded(model, weights, batch, sharded.forward(batch));
      expect_unsharded(model, weights, batch, selected.forward(batch));
    }
    EXPECT_TRUE(contents_of(*sharded.weights()) ==
                contents_of(*shard_quant_model(model, weights, options).model.weights()));
  }
  EXPECT_GT(pruned_ids, 0);
}

class TwoTables : public testing::Test {
 protected:
  static ShardingPlan plan_of(ShardingType type, const std::vector<int>& ranks) {
    return {{{"ebc", "movie", type, ranks}, {"ebc", "user", type, ranks}}, 2};
  }

  ShardedModel load(Topology topology = {}, const RuntimeOptions& runtime = {}) const {
    return shard_quant_model(model, weights, {std::move(topology), plan, {}, runtime}).model;
  }

  void expect_serves(const ShardedModel& sharded, const WeightSource& source) const {
    expect_unsharded(model, source, batch, sharded.forward(batch));
  }

  const Model model = complete_model({{{.tables = {{"movie", 1000, 4, {"movie", "history"}},
                                                   {.name = "user",
                                                    .num_embeddings = 50,
                                                    .embedding_dim = 4,
                                                    .data_type = DataType::kInt4}}}}});
  EditedWeights weights{model, 1};
  const EditedWeights newer{model, 2};
  const ShardingPlan plan = plan_of(ShardingType::kRowWise, {0, 1});
  const Batch batch =
      make_batch({{"movie", {{1}, {999}}}, {"history", {{1, 2, -1}, {}}}, {"user", {{7}, {}}}});
  FloatRows update{list_tables(model)[0], {1, 999}, {1, 2, 3, 4, 5, 6, 7, 8}};
};

TEST_F(TwoTables, ABadUpdateChangesNothing) {
  const ShardedModel sharded = load();
  const auto refused = [&](const char* table, const Ids& ids, const TensorView& rows) {
    return refusal([&] { sharded.update_rows(table, view_of(ids), rows); });
  };
  EXPECT_MENTIONS(refused("movies", update.ids, update.rows()), "the nearest is 'movie'");
  EXPECT_MENTIONS(
      refused("movie", {1, 1000}, update.rows()),
      "table 'movie' in 'ebc': id 1000 cannot be updated, because its ids are 0 to 999");
  EXPECT_MENTIONS(refused("movie", {1, -1}, update.rows()), "id -1 cannot be updated");
  EXPECT_MENTIONS(refused("movie", {1}, update.rows()),
                  "are fp32 [2, 4], but for 1 id must be fp32, fp16 or bf16 [1, 4]");
  EXPECT_MENTIONS(refused("movie", update.ids, update.rows().slice_columns(0, 3)), "[2, 3]");
  EXPECT_MENTIONS(refusal([&] { sharded.update_rows("movie", update.rows(), update.rows()); }),
                  "must be an int32 or int64 vector");
  update.values[6] = NAN;
  EXPECT_MENTIONS(refused("movie", update.ids, update.rows()), "id 999 has nan in column 2");
  update.values[6] = -1e6F;
  EXPECT_MENTIONS(refused("movie", update.ids, update.rows()), "id 999 would overflow fp16");
  expect_serves(sharded, weights);
  EXPECT_EQ(sharded.stats().version, 0);
}

TEST_F(TwoTables, AnUpdateMayBeStridedAndNarrow) {
  const ShardedModel sharded = load();
  const std::vector<int32_t> ids = {1, 0, 999};
  // The bf16 of 1 to 8, column by column.
  const std::vector<uint16_t> columns = {0x3f80, 0x40a0, 0x4000, 0x40c0,
                                         0x4040, 0x40e0, 0x4080, 0x4100};
  const auto* data = reinterpret_cast<const std::byte*>(columns.data());
  sharded.update_rows("movie", {view_of(ids).data, ScalarType::kInt32, 1, {2, 1}, {2, 1}},
                      {data, ScalarType::kBFloat16, 2, {2, 4}, {1, 2}});
  weights.edit(update);
  expect_serves(sharded, weights);
}

TEST_F(TwoTables, ANameThatTwoModulesHaveNeedsItsPath) {
  Model twice = model;
  twice.modules.push_back({"other", ModuleKind::kPooled, model.modules[0].tables});
  const ShardedModel sharded = shard_quant_model(twice, RandomWeights(twice, 1)).model;
  EXPECT_MENTIONS(
      refusal([&] { sharded.update_rows("movie", view_of(update.ids), update.rows()); }),
      "use a full name, such as 'ebc/movie'");
}

TEST_F(TwoTables, AReloadReadsAFileAndKeepsOrChangesThePlan) {
  const ScratchFolder folder;
  quantize_checkpoint(model, newer, folder / "new");
  const ShardedModel sharded = load();
  const ShardingPlan before = sharded.plan();
  sharded.reload(folder / "new");
  expect_serves(sharded, newer);
  EXPECT_EQ(sharded.plan(), before);

  sharded.reload(*sharded.weights(), plan_of(ShardingType::kTableWise, {1}));
  expect_serves(sharded, newer);
  EXPECT_EQ(sharded.plan().tables[0].ranks, std::vector{1});
  EXPECT_EQ(sharded.rank_bytes(), (Ids{0, sharded.stats().bytes}));
}

TEST_F(TwoTables, AFailedReloadLeavesTheOldVersionServing) {
  const ScratchFolder folder;
  Model wider = model;
  wider.modules[0].tables[1].data_type = DataType::kInt8;
  quantize_checkpoint(wider, newer, folder / "wider");
  quantize_checkpoint(model, newer, folder / "cut");
  std::filesystem::resize_file(folder / "cut", 5000);
  EditedWeights spoilt = newer;
  update.values[7] = INFINITY;
  spoilt.edit(update);

  const ShardedModel sharded = load();
  EXPECT_MENTIONS(refusal([&] { sharded.reload(folder / "absent"); }), "absent");
  EXPECT_MENTIONS(refusal([&] { sharded.reload(folder / "cut"); }), "cut");
  EXPECT_MENTIONS(refusal([&] { sharded.reload(folder / "wider"); }), "data_type INT4");
  EXPECT_MENTIONS(refusal([&] { sharded.reload(spoilt); }), "row 999 has inf");
  ShardingPlan other = plan;
  other.world_size = 3;
  EXPECT_MENTIONS(refusal([&] { sharded.reload(newer, other); }),
                  "the new plan is for 3 ranks, but the model is on 2");
  other = {{plan.tables[0]}};
  EXPECT_MENTIONS(refusal([&] { sharded.reload(newer, other); }), "'user'");
  expect_serves(sharded, weights);
  EXPECT_EQ(sharded.stats().version, 0);
}

TEST_F(TwoTables, AReloadNeedsRoomForBothVersionsToTheByte) {
  const int64_t both = 2 * load().rank_bytes()[0];
  const ShardedModel tight = load({.memory_bytes = {both - 1}});
  EXPECT_MENTIONS(outage([&] { tight.reload(newer); }), "both versions at once, but rank 0");
  expect_serves(tight, weights);
  const ShardedModel enough = load({.memory_bytes = {both}});
  for (int i = 0; i < 3; ++i) enough.reload(newer);
  expect_serves(enough, newer);
}

TEST_F(TwoTables, RequestsAreAnsweredWhileAReloadReads) {
  const ShardedModel sharded = load();
  int answered = 0;
  sharded.reload(newer, {}, [&](int64_t /*done*/, int64_t /*total*/) {
    std::jthread([&] { expect_serves(sharded, weights); }).join();
    ++answered;
  });
  EXPECT_GT(answered, 0);
  expect_serves(sharded, newer);
}

TEST_F(TwoTables, AViewOfTheWeightsIsOfOneVersion) {
  std::optional<ShardedModel> sharded = load();
  const std::shared_ptr<const WeightSource> first = sharded->weights();
  const auto before = contents_of(*first);
  sharded->reload(newer);
  const std::shared_ptr<const WeightSource> second = sharded->weights();
  EXPECT_FALSE(contents_of(*second) == before);
  sharded->update_rows("movie", view_of(update.ids), update.rows());
  sharded.reset();
  EXPECT_TRUE(contents_of(*first) == before);
  EXPECT_MENTIONS(refusal([&] { contents_of(*second); }), "were updated while");
}

TEST_F(TwoTables, StatsCountEveryHandleAcrossReloads) {
  const ShardedModel sharded = load({}, {.bad_ids = BadIds::kSkip});
  sharded.forward(batch);
  const ServingStats early = sharded.stats();
  sharded.select({{{"only", {"user", "user"}}}}).forward(make_batch({{"user", {{50, 3, 70}}}}));
  sharded.reload(newer, plan_of(ShardingType::kReplicated, {}));
  sharded.forward(make_batch({{"movie", {{1000}}}, {"history", {{}}}, {"user", {{-2, -1}}}}));
  sharded.update_rows("movie", view_of(update.ids), update.rows());
  EXPECT_MENTIONS(refusal([&] { sharded.forward(make_batch({{"user", {{1}}}})); }), "no key");

  const auto counts = [](const TableStats& table) {
    return Ids{table.requests, table.ids, table.skipped_ids, table.bytes};
  };
  const ServingStats all = sharded.stats();
  EXPECT_EQ((Ids{all.requests, all.failed_requests, all.version, all.updates, all.reloads}),
            (Ids{3, 1, 2, 1, 1}));
  EXPECT_EQ(all.tables[0].name, "ebc/movie");
  EXPECT_EQ(counts(all.tables[0]), (Ids{2, 6, 1, 2 * 8000}));
  EXPECT_EQ(counts(all.tables[1]), (Ids{3, 6, 3, 2 * 448}));  // Rounded up to cache lines.
  EXPECT_EQ(all.bytes, 2 * 8448);
  EXPECT_EQ(std::reduce(all.latency.counts.begin(), all.latency.counts.end()), 3);
  EXPECT_GT(all.latency.percentile_ms(0), 0);
  EXPECT_GT(all.pauses.percentile_ms(100), 0);

  const ServingStats recent = all.since(early);
  EXPECT_EQ(recent.requests, 2);
  EXPECT_EQ(counts(recent.tables[0]), (Ids{1, 1, 1, 2 * 8000}));
  EXPECT_EQ(std::reduce(recent.latency.counts.begin(), recent.latency.counts.end()), 2);
  EXPECT_MENTIONS(refusal([&] { early.since(all); }), "earlier stats");
}

TEST(LatencyHistogram, GivesPercentilesToWithinHalfABin) {
  for (const int64_t unit_ns : Ids{1, 37, 1000, 999'999'999}) {
    LatencyHistogram histogram;
    EXPECT_EQ(histogram.percentile_ms(50), 0);
    for (int64_t i = 1; i <= 1000; ++i) ++histogram.counts[LatencyHistogram::bin_of(i * unit_ns)];
    for (const double percent : {0.1, 1.0, 50.0, 90.0, 99.0, 100.0}) {
      const double exact_ms = percent * 10 * static_cast<double>(unit_ns) / 1e6;
      EXPECT_NEAR(histogram.percentile_ms(percent), exact_ms, exact_ms / 32);
    }
  }
  EXPECT_EQ(LatencyHistogram::bin_of(INT64_MAX), LatencyHistogram::kBins - 1);
  EXPECT_MENTIONS(refusal([] { LatencyHistogram().percentile_ms(101); }), "from 0 to 100");
}

// Each reader stays inside until another has entered, so the mutex is never empty by itself. Only a
// writer that holds new readers back, and so makes one give up waiting, can ever get in.
TEST(PhaseFairMutex, ReadersThatOverlapForEverDoNotStarveAWriter) {
  PhaseFairMutex mutex;
  std::atomic<int64_t> entries = 0;
  std::atomic<int> inside = 0;
  const auto read = [&](const std::stop_token& token) {
    while (!token.stop_requested()) {
      const PhaseFairMutex::ReadLock reading(mutex);
      ++inside;
      const int64_t own = ++entries;
      for (int i = 0; i < 50 && entries == own; ++i) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        const PhaseFairMutex::ReadLock again(mutex);
      }
      --inside;
    }
  };
  const std::jthread first(read);
  const std::jthread second(read);
  for (int write = 0; write < 5; ++write) {
    for (const int64_t before = entries; entries < before + 4;) std::this_thread::yield();
    const PhaseFairMutex::WriteLock writing(mutex);
    EXPECT_EQ(inside, 0);
  }
}

TEST(PhaseFairMutex, WritersBackToBackDoNotStarveAReader) {
  PhaseFairMutex mutex;
  int64_t writes = 0;
  const std::jthread writer([&](const std::stop_token& token) {
    while (!token.stop_requested()) {
      const PhaseFairMutex::WriteLock writing(mutex);
      ++writes;
      std::this_thread::yield();
      ++writes;
    }
  });
  for (int64_t seen = 0; seen < 200;) {
    const PhaseFairMutex::ReadLock reading(mutex);
    seen = writes;
    ASSERT_EQ(seen % 2, 0);
  }
}

}  // namespace
}  // namespace shardwright
