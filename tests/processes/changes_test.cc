// Updates and reloads across processes.

#include <atomic>
#include <cmath>
#include <future>
#include <thread>

#include "shardwright/inference/quantize.h"
#include "shardwright/tests/processes/small_model.h"
#include "shardwright/tests/support/edited_weights.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/random_problem.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

ON_EACH_BACKEND(Changes);

TEST_P(Changes, ReachEveryRankWhetherOneAsksOrAll) {
  const int seeds = GetParam() == Backend::kThreads ? 30 : 6;
  for (int world_size = 1; world_size <= 3; ++world_size) {
    run(world_size, [&](TestRank& me) {
      for (int seed = 100 * world_size; seed < 100 * world_size + seeds; ++seed) {
        SCOPED_TRACE("seed " + std::to_string(seed));
        Random random(seed);
        const Model model = draw_model(random);
        EditedWeights weights(model, seed);
        ShardOptions options{.sharding_plan = draw_plan(model, world_size, random),
                             .runtime = {.threads = 1, .group = {me.communicator}}};
        if (random.chance(0.4)) options.topology.serving = Serving::kSameBatch;
        if (random.chance(0.3)) options.runtime.group.source_rank = world_size - 1;
        auto [sharded, plan] = shard_quant_model(model, weights, options);
        const ShardedModel selected = sharded.select(draw_outputs(model, random));
        for (int step = 1; step <= 4; ++step) {
          const int64_t asker = random.between(-1, world_size - 1);
          const bool asks = asker < 0 || asker == me.rank;
          if (random.chance(0.3)) {
            weights = EditedWeights(model, random.bits());
            plan = draw_plan(model, world_size, random);
            if (asks) sharded.reload(weights, plan);
          } else {
            const FloatRows update = draw_rows(model, 40, random);
            const int64_t pruned_ids = weights.edit(update);
            if (asks) {
              EXPECT_EQ(
                  sharded.update_rows(update.name(), view_of(update.ids), update.rows()).pruned_ids,
                  pruned_ids);
            }
          }
          const Batch batch = draw_batch(model, random);
          expect_unsharded(model, weights, batch, selected.forward(batch),
                           reordered_tables(model, plan));
          EXPECT_EQ(sharded.stats().version, step);
        }
        EXPECT_EQ(sharded.stats().requests, 4);
        EXPECT_EQ(sharded.stats().bytes, sharded.rank_bytes()[me.rank]);
      }
    });
  }
}

// Calls `before_read` before shards are read, but not for the single rows of a fingerprint.
class WatchedWeights final : public WeightSource {
 public:
  WatchedWeights(const Model& model, uint64_t seed, std::function<void()> before_read)
      : base_(model, seed), before_read_(std::move(before_read)) {}

  std::string origin() const override { return base_.origin(); }
  std::vector<std::string> names() const override { return base_.names(); }
  std::optional<TensorInfo> find(const std::string& name) const override {
    return base_.find(name);
  }
  void read_rows(const std::string& name, int64_t begin, int64_t count,
                 std::byte* out) const override {
    if (count > 1) before_read_();
    base_.read_rows(name, begin, count, out);
  }

 private:
  RandomWeights base_;
  std::function<void()> before_read_;
};

Batch everywhere() { return SmallModel::batch({{1, 40, 80}, {2}}); }

FloatRows rows_for(const SmallModel& small, size_t table, const std::vector<int64_t>& ids,
                   float first) {
  FloatRows update{list_tables(small.model)[table], ids};
  for (size_t i = 0; i < 8 * ids.size(); ++i) update.values.push_back(first++);
  return update;
}

ChangeReport apply(const ShardedModel& model, const FloatRows& update) {
  return model.update_rows(update.name(), view_of(update.ids), update.rows());
}

void expect_serves(const SmallModel& small, const ShardedModel& model, const WeightSource& source) {
  expect_unsharded(small.model, source, everywhere(), model.forward(everywhere()),
                   reordered_tables(small.model, model.plan()));
}

TEST_P(Changes, RowsGoOnlyToTheirOwnersAndOnce) {
  run(3, [](TestRank& me) {
    const SmallModel small(me);
    const ShardedModel model = small.load();
    const auto received = [&](const std::vector<int64_t>& ids) {
      const int64_t before = me->traffic().bytes_received;
      apply(model, rows_for(small, 2, ids, 0));
      return me->traffic().bytes_received - before;
    };
    const int64_t headers = received({});
    // An id takes 8 bytes and its row 12. Rank 1 owns rows 30 to 59.
    EXPECT_EQ(received({0, 30, 31, 59, 60}) - headers, (std::array{0, 60, 20}[me.rank]));
  });
}

TEST_P(Changes, UpdatesThatMeetAreMadeInRankOrderOrNotAtAll) {
  run(3, [](TestRank& me) {
    const SmallModel small(me);
    const ShardedModel model = small.load();
    EditedWeights weights(small.model, 7);
    const auto of_rank = [&](int rank) {
      return rows_for(small, rank == 1 ? 1 : 3, {1, 40 * rank}, static_cast<float>(rank));
    };
    FloatRows own = of_rank(me.rank);
    if (me.rank == 2) own.values[3] = NAN;
    EXPECT_MENTIONS(refusal([&] { apply(model, own); }), "id 1 has nan");
    own = of_rank(me.rank);
    if (me.rank == 1) own.ids[0] = 90;
    EXPECT_MENTIONS(refusal([&] { apply(model, own); }), "id 90 cannot be updated");
    expect_serves(small, model, weights);

    EXPECT_EQ(apply(model, of_rank(me.rank)).version, 1);
    for (int rank = 0; rank < 3; ++rank) weights.edit(of_rank(rank));
    expect_serves(small, model, weights);
  });
}

TEST_P(Changes, AnUpdateThatRepeatsAnEarlierRanksStillComesLast) {
  run(3, [](TestRank& me) {
    const SmallModel small(me);
    const ShardedModel model = small.load();
    apply(model, rows_for(small, 3, {1}, me.rank == 1 ? 100 : 0));
    EditedWeights weights(small.model, 7);
    weights.edit(rows_for(small, 3, {1}, 0));
    expect_serves(small, model, weights);
  });
}

TEST_P(Changes, ARankThatOnlyServesCanUpdateFromAnotherThread) {
  run(2, [](TestRank& me) {
    me.set_timeout(std::chrono::seconds(2));
    SmallModel small(me, Serving::kFrontEnd);
    small.options.sharding_plan.reset();
    const ShardedModel model = small.load();
    const FloatRows update = rows_for(small, 0, {1}, 5);
    if (me.rank == 1) {
      const std::jthread updater([&] {
        std::this_thread::sleep_for(std::chrono::milliseconds(200));
        EXPECT_EQ(refusal([&] { apply(model, update); }), "<not refused>");
      });
      return model.serve();
    }
    for (int wait = 0; wait < 1000 && model.stats().version == 0; ++wait) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    EditedWeights weights(small.model, 7);
    weights.edit(update);
    expect_serves(small, model, weights);
  });
}

TEST_P(Changes, AReloadThatFailsOnOneRankChangesNone) {
  run(3, [](TestRank& me) {
    SmallModel small(me);
    const ShardedModel model = small.load();
    const WatchedWeights unreadable(small.model, 8, [&] {
      if (me.rank == 1) fail(ErrorKind::kUnavailable, "the disk is gone");
    });
    EXPECT_MENTIONS(outage([&] { model.reload(unreadable); }), "the disk is gone");
    EXPECT_MENTIONS(refusal([&] { model.reload(RandomWeights(small.model, me.rank / 2)); }),
                    "ranks 0 and 2 were given different weights");
    ShardingPlan plan = model.plan();
    if (me.rank == 2) plan.tables.pop_back();
    EXPECT_MENTIONS(refusal([&] { model.reload(small.weights, plan); }), "'copies'");
    expect_serves(small, model, small.weights);
    EXPECT_EQ(model.stats().version, 0);
  });
}

TEST_P(Changes, RanksThatOnlyServeFollowTheFrontEnd) {
  const ScratchFolder folder;
  run(3, [&](TestRank& me) {
    const SmallModel small(me, Serving::kFrontEnd);
    const ShardedModel model = small.load();
    if (me.rank != 0) {
      model.serve();
      EXPECT_EQ(model.stats().version, 2);
      EXPECT_EQ(model.plan().tables[0].sharding_type, ShardingType::kRowWise);
      return;
    }
    EditedWeights weights(small.model, 8);
    quantize_checkpoint(small.model, weights, folder / "new", {.threads = 1});
    EXPECT_MENTIONS(refusal([&] { model.reload(folder / "absent"); }), "absent");
    ShardingPlan plan = model.plan();
    plan.tables[0] = {"ebc", "whole", ShardingType::kRowWise, {2, 1}};
    model.reload(folder / "new", plan);
    const FloatRows update = rows_for(small, 0, {80, 2}, 5);
    apply(model, update);
    weights.edit(update);
    expect_serves(small, model, weights);
    model.stop();
    EXPECT_MENTIONS(refusal([&] { apply(model, update); }), "the group has stopped");
  });
}

TEST_P(Changes, RequestsGoOnDuringAReloadThatOutlastsTheTimeout) {
  for (const Serving serving : {Serving::kPerRank, Serving::kSameBatch}) {
    run(3, [&](TestRank& me) {
      me.set_timeout(std::chrono::milliseconds(1000));
      const SmallModel small(me, serving);
      const ShardedModel model = small.load();
      std::atomic<bool> is_reading = false;
      std::atomic<bool> may_read = false;
      const WatchedWeights slow(small.model, 8, [&] {
        is_reading = true;
        while (!may_read) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      });
      std::future<ChangeReport> reloaded = std::async([&] { return model.reload(slow); });
      while (!is_reading) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      for (int call = 0; call < 40; ++call) {
        expect_serves(small, model, small.weights);
        std::this_thread::sleep_for(
            std::chrono::milliseconds(me.rank));  // So that changes interrupt.
        EXPECT_MENTIONS(refusal([&] { model.forward(SmallModel::batch({{90}})); }), "id 90");
      }
      if (me.rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(1200));
      may_read = true;
      EXPECT_EQ(reloaded.get().version, 1);
      expect_serves(small, model, slow);
    });
  }
}

TEST(LostRank, DuringAReloadFailsItAndEveryLaterCallOnTheOthers) {
  for (const bool dies : {true, false}) {
    run_ranks(Backend::kSharedMemory, 3, [&](TestRank& me) {
      me.set_timeout(std::chrono::milliseconds(1500));
      const SmallModel small(me);
      const ShardedModel model = small.load();
      const WatchedWeights fatal(small.model, 8, [&] {
        if (me.rank == 1) dies ? me.die() : me.freeze();
      });
      EXPECT_MENTIONS(outage([&] { model.reload(fatal); }), "the reload was given up: ");
      EXPECT_EQ(model.stats().version, 0);
      EXPECT_MENTIONS(outage([&] { model.forward(everywhere()); }), "the group is broken");
    });
  }
}

TEST(LostRank, DuringAReloadEndsTheServeLoop) {
  run_ranks(Backend::kSharedMemory, 3, [&](TestRank& me) {
    me.set_timeout(std::chrono::milliseconds(1500));
    const SmallModel small(me, Serving::kFrontEnd);
    const ShardedModel model = small.load();
    if (me.rank == 0) model.reload(WatchedWeights(small.model, 8, [&] { me.die(); }));
    EXPECT_MENTIONS(outage([&] { model.serve(); }), "failed on rank");
    EXPECT_EQ(model.stats().version, 0);
  });
}

}  // namespace
}  // namespace shardwright
