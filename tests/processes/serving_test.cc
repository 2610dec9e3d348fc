// What a request costs, and what becomes of it when something is wrong.

#include <algorithm>
#include <thread>

#include "shardwright/tests/processes/small_model.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright {
namespace {

using std::chrono::milliseconds;

// Bytes on the wire, as docs/processes.md gives them.
constexpr int64_t kHeaders = 2 * 120;
constexpr int64_t lookup_bytes(int64_t ids, int64_t bags = 2) {
  return 32 + 8 * (bags + 1) + round_up(4 * ids, 8);
}

template <typename Action>
Traffic traffic_of(const TestRank& me, const Action& action) {
  const Traffic before = me->traffic();
  action();
  const Traffic after = me->traffic();
  return {after.rounds - before.rounds, after.collectives - before.collectives,
          after.bytes_sent - before.bytes_sent, after.bytes_received - before.bytes_received};
}

// Rank 0's traffic for one request, while the others sit out.
Traffic request(const TestRank& me, const ShardedModel& model, const std::string& output,
                const Batch& batch) {
  const ShardedModel selected = output.empty() ? model : model.select({{{"only", {output}}}});
  const Traffic traffic =
      traffic_of(me, [&] { me.rank == 0 ? (void)selected.forward(batch) : model.sit_out(); });
  EXPECT_EQ(traffic.rounds, 1);
  EXPECT_LE(traffic.collectives, 3);
  return traffic;
}

ON_EACH_BACKEND(ThreeRanks);

TEST_P(ThreeRanks, ARequestIsThreeCollectivesThatCarryOnlyWhatTheyMust) {
  run(3, [](TestRank& me) {
    const ShardedModel model = SmallModel(me).load();
    // Rank 0 owns rows 0 to 29, rank 1 those up to 59, and rank 2 the rest.
    const Batch batch = SmallModel::batch({{1, 2, 3, 31}, {32, 61, -1}});
    const auto expect = [&](const std::string& output, int64_t collectives, int64_t sent,
                            int64_t received) {
      const Traffic traffic = request(me, model, output, batch);
      if (me.rank != 0) return;
      EXPECT_EQ(traffic.collectives, collectives) << output;
      EXPECT_EQ(traffic.bytes_sent, kHeaders + sent) << output;
      EXPECT_EQ(traffic.bytes_received, kHeaders + received) << output;
    };
    constexpr int64_t kColumn = 2 * sizeof(float);
    expect("copies", 1, 0, 0);
    expect("whole", 3, lookup_bytes(7), 8 * kColumn);
    expect("columns", 3, 3 * lookup_bytes(7), 6 * kColumn);
    expect("rows", 3, lookup_bytes(2) + lookup_bytes(1), 16 * kColumn);
    expect("", 3, 4 * lookup_bytes(7) + lookup_bytes(2) + lookup_bytes(1), 30 * kColumn);
  });
}

TEST_P(ThreeRanks, APerRequestFeatureCrossesTheWireOnceBothWays) {
  run(3, [](TestRank& me) {
    SmallModel small(me);
    const SmallModel::Bags candidates(100, {5});
    const Batch batch =
        broadcast_requests(make_batch({{"whole", {{1, 2, 3}}},
                                       {"columns", candidates},
                                       {"rows", candidates},
                                       {"copies", candidates}}),
                           std::vector<std::string>{"whole"}, std::vector<int64_t>{100});
    for (const ScalarType wire : {ScalarType::kFloat32, ScalarType::kBFloat16}) {
      small.options.runtime.group.wire_dtype = wire;
      const Traffic traffic = request(me, small.load(), "whole", batch);
      if (me.rank != 0) continue;
      EXPECT_EQ(traffic.bytes_sent, kHeaders + lookup_bytes(3, 1));
      EXPECT_EQ(traffic.bytes_received, kHeaders + 8 * element_bytes(wire));
    }
  });
}

TEST_P(ThreeRanks, NoIdsTravelWhenAllHoldTheBatch) {
  run(3, [](TestRank& me) {
    const SmallModel small(me, Serving::kSameBatch);
    const ShardedModel model = small.load();
    const Batch batch = SmallModel::batch({std::vector<int64_t>(5000, 40)});
    const Traffic traffic = traffic_of(me, [&] { small.expect_right(model, batch); });
    EXPECT_EQ(traffic.collectives, 2);
    // A column shard's two values are padded to 16 bytes, and every rank has 8 partial sums.
    const int64_t own_bytes = std::array{16, 32 + 16, 2 * 16}[me.rank] + 32;
    EXPECT_EQ(traffic.bytes_sent, kHeaders + 2 * own_bytes);
  });
}

TEST_P(ThreeRanks, ABadBatchFailsOnlyItsOwnCall) {
  run(3, [](TestRank& me) {
    const SmallModel small(me);
    const ShardedModel model = small.load();
    const Batch good =
        SmallModel::batch(SmallModel::Bags(me.rank, {me.rank, 45, 89}));  // Rank 0's is empty.
    const auto expect_only_rank_1_fails = [&](const std::function<void()>& call,
                                              const std::string& message) {
      if (me.rank != 1) return small.expect_right(model, good);
      EXPECT_MENTIONS(refusal(call), message);
    };
    expect_only_rank_1_fails([&] { model.forward(SmallModel::batch({{1}, {90}})); },
                             "sample 1: id 90 is outside");
    expect_only_rank_1_fails([&] { model.forward(make_batch({{"whole", {{1}}}})); },
                             "no key 'columns'");
    expect_only_rank_1_fails([&] { model.forward_into(good, {}); }, "0 output buffers given");
    small.expect_right(model, good);
    EXPECT_MENTIONS(refusal([&] { model.weights(); }), "spread over 3 processes");
    EXPECT_MENTIONS(refusal([&] { model.serve(); }), "serve() needs front_end serving");
  });
}

TEST_P(ThreeRanks, ASharedBatchThatIsBadOrNotSharedFailsOnAll) {
  run(3, [](TestRank& me) {
    const SmallModel small(me, Serving::kSameBatch);
    const ShardedModel model = small.load();
    EXPECT_MENTIONS(refusal([&] { model.forward(SmallModel::batch({{90}})); }), "id 90 is outside");
    EXPECT_MENTIONS(refusal([&] { model.forward(SmallModel::batch({{me.rank == 2 ? 90 : 1}})); }),
                    "id 90 is outside");
    EXPECT_MENTIONS(refusal([&] { model.forward(SmallModel::batch({{me.rank / 2}})); }),
                    "ranks 0 and 2 have different batches");
    Batch shared = SmallModel::batch({{1}, {2}});
    const Tensor order = Tensor::matrix(ScalarType::kInt64, 4, 3);
    std::fill_n(order.view.as<int64_t>(), 12, me.rank / 2);
    shared.inverse_indices = order.view;
    EXPECT_MENTIONS(refusal([&] { model.forward(shared); }), "different batches");
    small.expect_right(model, SmallModel::batch({{1, 50}, {}}));
  });
}

TEST_P(ThreeRanks, CallsOfDifferentModelsAreNotMixed) {
  run(3, [](TestRank& me) {
    SmallModel small(me);
    const ShardedModel first = small.load();
    small.weights = RandomWeights(small.model, 8);
    const ShardedModel second = small.load();
    const Batch batch = SmallModel::batch({{1}});
    EXPECT_MENTIONS(refusal([&] { (me.rank == 1 ? first : second).forward(batch); }),
                    "ranks 0 and 1 called models with different weights");
    small.expect_right(second, batch);
  });
}

TEST_P(ThreeRanks, CallsFromManyThreadsEachGetTheirOwnAnswer) {
  run(3, [](TestRank& me) {
    const SmallModel small(me);
    const ShardedModel model = small.load();
    {
      std::vector<std::jthread> callers;
      for (int thread = 0; thread <= 2 * me.rank; ++thread) {
        callers.emplace_back([&, thread] {
          for (int call = 0; call < 20; ++call) {
            small.expect_right(model, SmallModel::batch(SmallModel::Bags(
                                          call % 4, {call, 30 + thread, 60 + me.rank})));
          }
        });
      }
    }
    model.stop();  // The ranks had different numbers of calls.
    EXPECT_MENTIONS(refusal([&] { model.forward(SmallModel::batch({})); }),
                    "the group has stopped");
    me->barrier();
  });
}

TEST_P(ThreeRanks, TheServeLoopOutlastsIdleTimeAndEndsWithTheFrontEnd) {
  run(3, [](TestRank& me) {
    me.set_timeout(milliseconds(1000));
    const SmallModel small(me, Serving::kFrontEnd);
    {
      const ShardedModel model = small.load();
      if (me.rank == 0) {
        std::this_thread::sleep_for(milliseconds(1500));
        EXPECT_MENTIONS(refusal([&] { model.forward(SmallModel::batch({{90}})); }), "id 90");
        small.expect_right(model, SmallModel::batch({{1, 40, 80}}));
      } else {
        model.serve();
      }
    }
    me->barrier();
  });
}

// Runs a lookup as its rank's last act.
class FatalExecutor final : public Executor {
 public:
  int concurrency() const override { return 1; }
  void parallel_for(int64_t count, TaskRef task) override {
    if (last_act) last_act();
    while (count-- > 0) task(count);
  }

  std::function<void()> last_act;
};

TEST_P(ThreeRanks, NoSurvivorReturnsOutputWhenARankIsLostInMidRequest) {
  constexpr milliseconds kTimeout(1500);
  for (const bool dies : {true, false}) {
    run(3, [&](TestRank& me) {
      me.set_timeout(kTimeout);
      SmallModel small(me, dies ? Serving::kPerRank : Serving::kSameBatch);
      const auto executor = std::make_shared<FatalExecutor>();
      small.options.runtime.executor = executor;
      const ShardedModel model = small.load();
      if (me.rank == 1) executor->last_act = [&] { dies ? me.die() : me.freeze(); };
      const auto start = std::chrono::steady_clock::now();
      EXPECT_MENTIONS(outage([&] { model.forward(SmallModel::batch({{1, 40, 80}})); }),
                      "lookup (round");
      EXPECT_TRUE(std::chrono::steady_clock::now() - start <= 2 * kTimeout);
      EXPECT_MENTIONS(outage([&] { model.forward(SmallModel::batch({})); }), "the group is broken");
    });
  }
}

}  // namespace
}  // namespace shardwright
