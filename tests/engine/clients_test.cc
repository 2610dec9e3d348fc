// One suite for every client.

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>

#include "shardwright/comm/round.h"
#include "shardwright/core/batch_ops.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/inference/verify.h"
#include "shardwright/planner/cost_model.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/sharding/lookup/message.h"
#include "shardwright/tests/cuda/emulated_gpu.h"
#include "shardwright/tests/support/edited_weights.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/random_problem.h"
#include "tests/engine/ways.h"

namespace shardwright {
namespace {

using enum ShardingType;
using namespace std::chrono_literals;

class Client : public testing::TestWithParam<Way> {
 protected:
  // Runs body(rank, model) on the ranks that have batches, while the others serve.
  static void serve(const Model& model, const WeightSource& weights, const ShardingPlan& plan,
                    const std::function<void(int, const ShardedModel&)>& body,
                    const std::function<void(RuntimeOptions&)>& adjust = {}) {
    run_processes(GetParam(), [&](int rank, ShardOptions options) {
      options.sharding_plan = plan;
      if (adjust) adjust(options.runtime);
      const ShardedModel sharded = shard_quant_model(model, weights, options).model;
      if (rank < GetParam().callers()) body(rank, sharded);
      sharded.stop();
    });
  }
};

INSTANTIATE_TEST_SUITE_P(, Client, testing::ValuesIn(every_way()),
                         testing::PrintToStringParamName());

TEST_P(Client, GivesTheUnshardedAnswerBeforeAndAfterAnUpdate) {
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    Model model = draw_model(random);
    model.batch_size = 2;
    const ShardingPlan plan = draw_plan(model, kRanks, random);
    const FloatRows update = draw_rows(model, 20, random);
    const EditedWeights before(model, seed);
    EditedWeights after(model, seed);
    after.edit(update);
    const auto body = [&](int rank, const ShardedModel& sharded) {
      Random own = random.fork(GetParam().serving == Serving::kPerRank ? rank : 0);
      const ShardedModel selected = sharded.select(draw_outputs(model, own));
      const Batch batch = draw_batch(model, own);
      const std::vector<bool> reordered = reordered_tables(model, plan);
      expect_unsharded(model, before, batch, to_host(selected.forward(batch)), reordered);
      if (rank == 0) sharded.update_rows(update.name(), view_of(update.ids), update.rows());
      expect_unsharded(model, after, batch, to_host(selected.forward(batch)), reordered);
    };
    serve(model, before, plan, body, [&](RuntimeOptions& runtime) {
      if (seed % 2 == 0) runtime.group.least_buffer_bytes = 0;  // Then batches are cut.
    });
  }
}

// A table of 96 rows. Its batch has 12 bags, with two ids in each third of the rows.
struct OneTable {
  OneTable(ModuleKind kind, TableConfig table, ShardingType type, const std::vector<int>& ranks) {
    table.name = "t";
    table.num_embeddings = 96;
    table.embedding_dim = 12;
    table.pooling_factors = {6};
    model = complete_model({{{"ebc", kind, {table}}}, 12});
    plan = {{{"ebc", "t", type, ranks}}, kRanks};
  }

  Model model;
  ShardingPlan plan;
  Batch batch = make_batch({{"t", std::vector<std::vector<int64_t>>(12, {1, 2, 40, 41, 70, 95}),
                             std::vector<std::vector<float>>(12, {1, 2, 3, 4, 5, 6})}});
};

// What each rank receives from the others in one step of serving, apart from the rounds' headers.
// In one process it is the mean over the GPUs that could hold the batch.
std::vector<double> measure_traffic(const Way& way, const OneTable& one) {
  std::vector<double> received(kRanks);
  const RandomWeights weights(one.model, 1);
  run_processes(way, [&](int rank, ShardOptions options) {
    options.sharding_plan = one.plan;
    const ShardedModel sharded = shard_quant_model(one.model, weights, options).model;
    if (way.is_group()) {
      const Communicator& group = *options.runtime.group.communicator;
      const Traffic before = group.traffic();
      if (rank < way.callers()) sharded.forward(one.batch);
      sharded.stop();
      const Traffic after = group.traffic();
      const int64_t headers = (after.rounds - before.rounds) * (kRanks - 1) * 120;
      received[rank] = static_cast<double>(after.bytes_received - before.bytes_received - headers);
      return;
    }
    for (int gpu = 0; gpu < kRanks; ++gpu) cuda::take_counters(gpu);
    for (int home = 0; home < kRanks; ++home) {
      Batch batch = one.batch;
      if (way.device == DeviceType::kCuda) {
        batch.values = batch.own(cuda::copy_to_gpu(batch.values, *cuda::open_gpu(home).stream()));
      }
      sharded.forward(batch);
    }
    for (int gpu = 0; gpu < kRanks; ++gpu) {
      received[gpu] = static_cast<double>(cuda::take_counters(gpu).bytes_from_peers) / kRanks;
    }
  });
  return received;
}

double predict_traffic(const Way& way, const OneTable& one) {
  const Topology topology = complete_topology(
      {.world_size = kRanks, .compute_device = way.device, .serving = way.serving});
  const auto costs = make_cost_model(CostModelKind::kInference, topology, one.model);
  const TablePlacement placed = place_plan(one.model, topology, one.plan).front();
  const std::vector<ShardCost> each = shard_costs(*costs, one.model.modules[0].tables[0], placed);
  double bytes = 0;
  for (size_t s = 0; s < each.size(); ++s) {
    if (costs->rank_cost(placed.shards[s].rank).ms_per_traffic_byte > 0)
      bytes += each[s].traffic_bytes;
  }
  // In one process that is for a batch on a GPU without a copy. Each GPU had the batch in turn.
  return way.is_group() ? bytes : bytes * (kRanks - replicas_of(placed).count) / kRanks;
}

TEST_P(Client, MovesTheBytesThatTheCostModelPredicts) {
  const std::vector<std::pair<ModuleKind, TableConfig>> tables = {
      {ModuleKind::kPooled, {}},
      {ModuleKind::kPooled, {.is_weighted = true}},
      {ModuleKind::kPooled, {.pooling = Pooling::kMean, .num_embeddings_post_pruning = 30}},
      {ModuleKind::kPositionWeighted, {.is_weighted = true, .max_feature_lengths = {6}}},
      {ModuleKind::kSequence, {}},
      {ModuleKind::kSequence, {.num_embeddings_post_pruning = 30}}};
  const std::vector<std::pair<ShardingType, std::vector<int>>> shardings = {
      {kTableWise, {1}},     {kColumnWise, {2, 0, 2}}, {kRowWise, {2, 0, 1}},
      {kReplicated, {1, 2}}, {kReplicated, {0, 2}},    {kReplicated, {0, 1, 2}}};
  double total = 0;
  for (size_t t = 0; t < tables.size(); ++t) {
    for (const auto& [type, ranks] : shardings) {
      const OneTable one(tables[t].first, tables[t].second, type, ranks);
      const std::vector<double> received = measure_traffic(GetParam(), one);
      const double measured = std::reduce(received.begin(), received.end());
      EXPECT_NEAR(predict_traffic(GetParam(), one), measured, 1e-6)
          << "table " << t << ", " << name_of(type) << " on " << testing::PrintToString(ranks);
      total += measured;
    }
  }
  EXPECT_EQ(total > 0, GetParam().is_group() || GetParam().device == DeviceType::kCuda);
}

TEST_P(Client, ShortBagsComeBackAsStoredRowsBetweenCpuProcesses) {
  OneTable one(ModuleKind::kPooled, {}, kTableWise, {1});
  one.model.modules[0].tables[0].pooling_factors = {1};
  one.batch = make_batch({{"t", std::vector<std::vector<int64_t>>(12, {40})}});
  const std::vector<double> received = measure_traffic(GetParam(), one);
  EXPECT_NEAR(predict_traffic(GetParam(), one), std::reduce(received.begin(), received.end()),
              1e-6);
  if (!GetParam().is_group()) return;
  EXPECT_EQ(received[0], 12 * (GetParam().device == DeviceType::kCpu ? 4 + 12 : 4 * 12));
}

// Each has one id, if `longest` is 1. Otherwise most are empty, and the last has that many.
KeyBags draw_short_bags(const std::string& key, int64_t longest, Random& random) {
  KeyBags bags{key, std::vector<std::vector<int64_t>>(2500)};
  for (std::vector<int64_t>& bag : bags.bags) {
    bag.resize(longest == 1 ? 1 : &bag == &bags.bags.back() ? longest : random.between(0, 4) / 4);
    for (int64_t& id : bag) id = random.between(-1, 49);
  }
  return bags;
}

TEST_P(Client, StoredRowsGiveTheBitsOfOneProcess) {
  if (GetParam().device != DeviceType::kCpu) GTEST_SKIP() << "GPUs pool on the shard's rank";
  const std::array<std::pair<DataType, int64_t>, 4> shapes = {
      {{DataType::kInt8, 132}, {DataType::kInt4, 22}, {DataType::kInt2, 36}, {DataType::kFp16, 6}}};
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const auto [type, dim] = shapes[seed % 4];
    const Model model = complete_model(
        {{{"ebc",
           ModuleKind::kPooled,
           {{"a", 50, dim, {}, Pooling::kSum, type}, {"b", 50, dim, {}, Pooling::kMean, type}}},
          {"ec",
           ModuleKind::kSequence,
           {{.name = "c", .num_embeddings = 50, .embedding_dim = dim, .data_type = type}}}}});
    const ShardingPlan plan{{{"ebc", "a", kColumnWise, {2, 1}},
                             {"ebc", "b", kReplicated, {1, 2}},
                             {"ec", "c", kTableWise, {2}}},
                            kRanks};
    const int64_t longest = std::array{1, 3, 2100}[seed / 4];
    const Batch batch =
        make_batch({draw_short_bags("a", longest, random), draw_short_bags("b", longest, random),
                    draw_short_bags("c", longest, random)});
    const RandomWeights weights(model, seed);
    const Outputs expected =
        shard_quant_model(model, weights, {{.world_size = 1}}).model.forward(batch);
    const auto body = [&](int /*rank*/, const ShardedModel& sharded) {
      const Outputs outputs = sharded.forward(batch);
      for (size_t m = 0; m < expected.matrices.size(); ++m) {
        const TensorView want = expected.matrices[m].values.view;
        const TensorView got = outputs.matrices[m].values.view;
        ASSERT_EQ(got.size_bytes(), want.size_bytes());
        EXPECT_EQ(std::memcmp(got.data, want.data, want.size_bytes()), 0) << "matrix " << m;
      }
    };
    serve(model, weights, plan, body, [&](RuntimeOptions& runtime) {
      if (seed % 3 == 1) runtime.group.least_buffer_bytes = 0;  // Then batches are cut.
      // It means the same as none, so ranks may differ in stating it.
      if (GetParam().is_group() && runtime.group.communicator->rank() == 1)
        runtime.group.wire_dtype = ScalarType::kFloat32;
    });
  }
}

TEST_P(Client, SplitsABatchEvenlyAmongRemoteReplicas) {
  const std::vector<double> received =
      measure_traffic(GetParam(), {ModuleKind::kPooled, {}, kReplicated, {1, 2}});
  EXPECT_EQ(received[1], received[2]);
  EXPECT_EQ(received[1] > 0, received[0] > 0);
}

// Two tables, whose row 1 is at first random and then holds one number throughout.
struct TwoTables {
  float read(const ShardedModel& sharded, const std::string& table) const {
    return float_at(to_host(sharded.forward(batch)).at(table).values, 0, 0);
  }
  static void write(const ShardedModel& sharded, float value) {
    const std::vector<float> row(4, value);
    sharded.update_rows(
        "a", view_of(std::vector<int64_t>{1}),
        TensorView::matrix(std::as_bytes(std::span(row)).data(), ScalarType::kFloat32, 1, 4));
  }

  Model model = complete_model({{{.tables = {{"a", 9, 4}, {"b", 9, 4}}}}});
  RandomWeights weights{model, 1};
  ShardingPlan plan{{{"ebc", "a", kTableWise, {1}}, {"ebc", "b", kTableWise, {2}}}, kRanks};
  Batch batch = make_batch({{"a", {{1}}}, {"b", {{1}}}});
};

TEST_P(Client, ASnapshotHoldsChangesBackWhileRequestsGoOn) {
  const TwoTables two;
  const RandomWeights other(two.model, 2);
  for (const bool reloads : {false, true}) {
    serve(two.model, two.weights, two.plan, [&](int rank, const ShardedModel& sharded) {
      Snapshot snapshot = rank == GetParam().callers() - 1 ? sharded.pin() : Snapshot();
      const float first = two.read(sharded, "a");
      std::jthread changer([&] {
        if (rank == 0) reloads ? (void)sharded.reload(other) : TwoTables::write(sharded, 5);
      });
      for (int call = 0; call < 30; ++call) {
        std::this_thread::sleep_for(3ms);
        EXPECT_EQ(two.read(sharded, "a"), first);
      }
      std::jthread([moved = std::move(snapshot)] {}).join();
      changer.join();
      EXPECT_NE(two.read(sharded, "a"), first);
    });
  }
}

TEST_P(Client, AChangeThatASnapshotOutlastsFailsAndChangesNothing) {
  const TwoTables two;
  const auto body = [&](int rank, const ShardedModel& sharded) {
    const Snapshot snapshot = sharded.pin();
    const float first = two.read(sharded, "a");
    if (rank == 0) {
      EXPECT_MENTIONS(outage([&] { TwoTables::write(sharded, 5); }), "pin() was still held");
      EXPECT_MENTIONS(outage([&] { sharded.reload(RandomWeights(two.model, 2)); }), "pin_timeout");
    }
    EXPECT_EQ(two.read(sharded, "a"), first);
    EXPECT_EQ(sharded.stats().version, 0);
  };
  serve(two.model, two.weights, two.plan, body,
        [](RuntimeOptions& runtime) { runtime.pin_timeout = 30ms; });
}

TEST_P(Client, OverlappingSnapshotsEachSeeOneVersionAndLetUpdatesThrough) {
  if (GetParam().serving == Serving::kSameBatch) GTEST_SKIP() << "ranks must make the same calls";
  const TwoTables two;
  serve(two.model, two.weights, two.plan, [&](int rank, const ShardedModel& sharded) {
    if (rank != 0) return;
    const auto read_twice = [&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        const Snapshot snapshot = sharded.pin();
        const float first = two.read(sharded, "a");
        EXPECT_EQ(two.read(sharded, "a"), first);
      }
    };
    const std::jthread one(read_twice);
    const std::jthread another(read_twice);
    for (int value = 1; value <= 20; ++value) {
      std::this_thread::sleep_for(1ms);
      TwoTables::write(sharded, static_cast<float>(value));
    }
    EXPECT_EQ(two.read(sharded, "a"), 20);
  });
}

// Once armed, it overwrites four bytes of what one exchange receives from rank 0.
class CorruptingTransport final : public Transport {
 public:
  struct Damage {
    bool is_in_header = false;  // Then the offset is within the payload at its end.
    size_t offset = 0;
    int32_t value = 0;
  };

  explicit CorruptingTransport(std::shared_ptr<Transport> base) : base_(std::move(base)) {}

  int rank() const override { return base_->rank(); }
  int world_size() const override { return base_->world_size(); }
  void give_up() noexcept override { base_->give_up(); }
  void all_reduce(const MutableTensorView& values, Deadline deadline) override {
    base_->all_reduce(values, deadline);
  }
  void exchange(std::span<const Bytes> send, std::span<const MutableBytes> receive,
                Deadline deadline) override {
    base_->exchange(send, receive, deadline);
    if (!damage || exchanges_++ != (damage->is_in_header ? 0 : 1)) return;
    const MutableBytes block =
        damage->is_in_header ? receive[0].last(sizeof(HeaderPayload)) : receive[0];
    std::memcpy(&block[damage->offset], &damage->value, sizeof damage->value);
  }

  std::optional<Damage> damage;

 private:
  const std::shared_ptr<Transport> base_;
  int exchanges_ = 0;
};

TEST(FaultyPeer, AMalformedMessageIsAnErrorAndNeverAWrongAnswer) {
  constexpr size_t kOffsets = sizeof(ShardLookup);
  const std::vector<CorruptingTransport::Damage> damages = {
      {true, 4, -1},   // The high half of the request's size.
      {true, 12, -1},  // That of the response's.
      {true, 8, 16},   // The low half.
      {true, 16, 0},   // The number of lookups.
      {true, 16, 2},
      {true, 16, 1000},
      {true, 20, 16},  // The skew.
      {true, 20, 2},
      {false, offsetof(ShardKey, table), 1},
      {false, offsetof(ShardKey, feature), -1},
      {false, offsetof(ShardKey, set), 1},  // Rank 2 has that one.
      {false, offsetof(ShardKey, response_type), 77},
      {false, offsetof(ShardKey, response_type), static_cast<int32_t>(ScalarType::kFloat16)},
      {false, offsetof(ShardKey, response_type), static_cast<int32_t>(ScalarType::kUInt8)},
      {false, offsetof(ShardLookup, bags), 11},
      {false, offsetof(ShardLookup, bags) + 4, 1 << 30},
      {false, offsetof(ShardLookup, ids), 71},
      {false, kOffsets, 1},
      {false, kOffsets + 8, 1000},
      {false, kOffsets + 12, -1},
      {false, kOffsets + 12 * 8, 71}};
  const OneTable one(ModuleKind::kPooled, {}, kColumnWise, {1, 2});
  for (const DeviceType device : {DeviceType::kCpu, DeviceType::kCuda}) {
    for (const CorruptingTransport::Damage& damage : damages) {
      SCOPED_TRACE(testing::Message() << name_of(device) << ", offset " << damage.offset
                                      << ", value " << damage.value);
      Transports hosts = make_thread_group(kRanks);
      hosts[1] = std::make_shared<CorruptingTransport>(hosts[1]);
      auto* const faulty = static_cast<CorruptingTransport*>(hosts[1].get());
      const auto body = [&](int rank, ShardOptions options) {
        options.sharding_plan = one.plan;
        const ShardedModel sharded =
            shard_quant_model(one.model, RandomWeights(one.model, 1), options).model;
        if (rank == 1) faulty->damage = damage;
        const std::string message =
            outage([&] { rank == 0 ? (void)sharded.forward(one.batch) : sharded.sit_out(); });
        if (rank == 2) return;
        EXPECT_MENTIONS(message, rank == 1 ? "the message from rank 0 is malformed" : "rank");
      };
      run_processes({device, Serving::kPerRank}, body, std::move(hosts));
    }
  }
}

TEST(LocalClient, AtMostMaxInFlightCallsHoldBuffers) {
  for (const ShardingType type : {kColumnWise, kReplicated}) {
    const OneTable one(ModuleKind::kPooled, {}, type, {0, 1});
    const ShardOptions options{{.compute_device = DeviceType::kCuda, .max_in_flight = 2}, one.plan};
    const ShardedModel sharded =
        shard_quant_model(one.model, RandomWeights(one.model, 1), options).model;
    constexpr int kCallers = 4;
    std::atomic<int> entered = 0;
    std::atomic<int> most_at_once = 0;
    const auto allocate = [&](ScalarType dtype, int64_t rows, int64_t columns) {
      // Those that get in first wait for the rest, who come only if there is no limit.
      const int place = ++entered;
      const auto until = std::chrono::steady_clock::now() + (type == kReplicated ? 60s : 200ms);
      while (entered < kCallers && std::chrono::steady_clock::now() < until)
        std::this_thread::yield();
      int none = 0;
      if (place <= 2) most_at_once.compare_exchange_strong(none, entered);
      return cuda::allocate_matrix(dtype, rows, columns, *cuda::open_gpu(0).stream());
    };
    std::vector<std::jthread> callers(kCallers);
    for (std::jthread& caller : callers) {
      caller = std::jthread([&] { sharded.forward(one.batch, {.allocate = allocate}); });
    }
    callers.clear();
    if (type == kReplicated) {
      EXPECT_EQ(most_at_once, kCallers);  // The home has a replica, so no buffers are held.
    } else {
      EXPECT_LE(most_at_once, 2);
    }
  }
}

}  // namespace
}  // namespace shardwright
