// A caller without shards, and ranks that keep their earlier states.

#include <deque>
#include <thread>

#include <gtest/gtest.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/inference/memory_weights.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/shard.h"
#include "shardwright/sharding/remote/rank_shards.h"
#include "shardwright/sharding/remote/remote_tables.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/random_problem.h"

namespace shardwright {
namespace {

using Clock = RankShards::Clock;
constexpr int kRemoteRanks = 3;

class DirectClient final : public ShardClient {
 public:
  DirectClient(std::deque<RankShards>& ranks, uint64_t state) : ranks_(ranks), state_(state) {}

  int64_t room_bytes(int /*rank*/) const override { return 2000; }
  int64_t label_bytes() const override { return 0; }

  std::vector<int> called;

 private:
  void start(const MicroBatch& batch) override {
    for (const RankMessage& message : batch.messages) {
      called.push_back(message.rank);
      const ShardRequest request{
          .lookups = message.lookups, .arrays = message.request, .response = message.response};
      if (!ranks_[message.rank].serve(state_, request)) fail(ErrorKind::kUnavailable, "forgotten");
    }
  }
  void finish() override {}

  std::deque<RankShards>& ranks_;
  const uint64_t state_;
};

struct Fleet {
  Fleet(const Model& model, const WeightSource& weights, const ShardingPlan& plan,
        DeviceType device)
      : placed({model, {.world_size = kRemoteRanks, .compute_device = device}, plan, weights}) {
    for (int rank = 0; rank < kRemoteRanks; ++rank) ranks.emplace_back(placed, rank, options);
  }

  RuntimeOptions options{.executor = make_thread_pool(1)};
  PlacedCheckpoint placed;
  std::deque<RankShards> ranks;
};

class Remote : public testing::TestWithParam<DeviceType> {};

INSTANTIATE_TEST_SUITE_P(, Remote, testing::Values(DeviceType::kCpu, DeviceType::kCuda),
                         [](const auto& test) { return std::string(name_of(test.param)); });

TEST_P(Remote, GivesTheUnshardedAnswer) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Model model = draw_model(random);
    const RandomWeights weights(model, seed);
    Fleet fleet(model, weights, draw_plan(model, kRemoteRanks, random), GetParam());
    std::vector<bool> reordered;
    for (const TablePlacement& table : fleet.placed.version.placement) {
      reordered.push_back(table.sharding_type == ShardingType::kRowWise);
    }
    const RemoteTables tables(fleet.placed, {}, seed % 2 ? std::optional(0) : std::nullopt,
                              fleet.options);
    DirectClient client(fleet.ranks, fleet.placed.digest);
    const Batch batch = draw_batch(model, random);
    expect_unsharded(model, weights, batch, tables.forward(batch, client), reordered);
  }
}

// One table of 8 rows whose keys map starts with ids 100 and 101. Row r starts as {r, r}.
class History : public Remote {
 protected:
  History() {
    std::vector<float> rows;
    for (int row = 0; row < 8; ++row) rows.insert(rows.end(), 2, static_cast<float>(row));
    rows_ = std::move(rows);
    weights_.add("ebc.embedding_bags.t.weight",
                 TensorView::matrix(view_of(rows_).data, ScalarType::kFloat32, 8, 2));
    weights_.add("ebc.embedding_bags.t.weight_id", view_of(keys_));
  }

  Fleet& start(ShardingType type) {
    const Model model{{{.tables = {{.name = "t",
                                    .num_embeddings = 8,
                                    .embedding_dim = 2,
                                    .data_type = DataType::kFp32,
                                    .id_map = IdMapConfig{.kind = IdMapKind::kKeys}}}}}};
    const std::vector<int> ranks =
        type == ShardingType::kReplicated ? std::vector<int>() : std::vector{2, 1};
    fleet_.emplace(model, weights_, ShardingPlan{{{"ebc", "t", type, ranks}}}, GetParam());
    tables_.emplace(fleet_->placed, OutputSpec{}, 1, fleet_->options);
    return *fleet_;
  }

  void update(const std::vector<int64_t>& ids, float value) {
    const std::vector<float> values(2 * ids.size(), value);
    const TableUpdate update{
        "t", view_of(ids),
        TensorView::matrix(view_of(values).data, ScalarType::kFloat32, std::ssize(ids), 2)};
    for (RankShards& rank : fleet_->ranks)
      rank.add_update({&update, 1}, static_cast<uint64_t>(value));
  }

  // The last column of ids 100 to 103.
  std::vector<float> look_up(const WeightsState& state) {
    DirectClient client(fleet_->ranks, state.digest);
    const Outputs outputs =
        tables_->forward(make_batch({{"t", {{100}, {101}, {102}, {103}}}}), client);
    std::vector<float> column(4);
    for (int row = 0; row < 4; ++row) column[row] = float_at(outputs.at("t").values, row, 1);
    return column;
  }

  std::vector<float> rows_;
  const std::vector<int64_t> keys_ = {100, 101};
  MemoryWeights weights_;
  std::optional<Fleet> fleet_;
  std::optional<RemoteTables> tables_;
};

INSTANTIATE_TEST_SUITE_P(, History, testing::Values(DeviceType::kCpu, DeviceType::kCuda),
                         [](const auto& test) { return std::string(name_of(test.param)); });

TEST_P(History, EveryStateAnswersAsItDidInAnyOrder) {
  for (const ShardingType type :
       {ShardingType::kRowWise, ShardingType::kColumnWise, ShardingType::kReplicated}) {
    Fleet& fleet = start(type);
    update({101, 102}, 10);
    update({102, 103}, 20);
    update({100}, 30);
    const std::vector<std::vector<float>> expected = {
        {0, 1, 0, 0}, {0, 10, 10, 0}, {0, 10, 20, 20}, {30, 10, 20, 20}};
    const std::vector<WeightsState> states = fleet.ranks[1].states();
    ASSERT_EQ(states.size(), 4);
    EXPECT_EQ(fleet.ranks[0].states(), states);
    std::vector<std::jthread> threads;
    threads.reserve(3);
    for (uint64_t seed = 0; seed < 3; ++seed) {
      threads.emplace_back([&, seed] {
        Random random(seed);
        for (int call = 0; call < 30; ++call) {
          const int64_t state = random.between(0, 3);
          EXPECT_EQ(look_up(states[state]), expected[state]);
        }
      });
    }
  }
}

TEST_P(History, ABadUpdateAddsNoStateAndOnlyUnwantedStatesAreForgotten) {
  Fleet& fleet = start(ShardingType::kReplicated);
  update({101}, 10);
  update({101}, 20);
  EXPECT_MENTIONS(refusal([&] { update({1, 2, 3, 4, 5, 6, 7}, 30); }), "no free row");
  RankShards& rank = fleet.ranks[1];
  const std::vector<WeightsState> states = rank.states();
  ASSERT_EQ(states.size(), 3);
  EXPECT_EQ(look_up(states[0])[1], 1);

  const Clock::time_point before = Clock::now();
  EXPECT_TRUE(rank.keep(states[1].digest));
  EXPECT_FALSE(rank.forget_oldest(Clock::time_point::min(), Clock::time_point::max()));
  EXPECT_EQ(rank.states(), states);
  EXPECT_TRUE(rank.forget_oldest(Clock::time_point::max(), before));
  EXPECT_FALSE(rank.forget_oldest(Clock::time_point::max(), before));
  EXPECT_EQ(outage([&] { look_up(states[0]); }), "forgotten");
  EXPECT_EQ(look_up(states[1])[1], 10);
  EXPECT_GT(rank.history_bytes(), 0);
  EXPECT_TRUE(rank.forget_oldest(Clock::time_point::max(), Clock::time_point::max()));
  EXPECT_FALSE(rank.keep(states[1].digest));
  EXPECT_EQ(look_up(states[2])[1], 20);
  EXPECT_EQ(rank.history_bytes(), 0);
}

TEST_P(History, AReplicatedTableIsLookedUpOnTheNearestRank) {
  Fleet& fleet = start(ShardingType::kReplicated);
  DirectClient client(fleet.ranks, fleet.placed.digest);
  tables_->forward(make_batch({{"t", {{100}, {101}, {102}}}}), client);
  EXPECT_EQ(client.called, std::vector{1});
}

}  // namespace
}  // namespace shardwright
