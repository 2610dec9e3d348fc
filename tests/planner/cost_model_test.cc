#include "shardwright/planner/cost_model.h"

#include <gtest/gtest.h>

#include "shardwright/tests/planner/mentions_all.h"
#include "shardwright/tests/planner/problems.h"
#include "shardwright/tests/support/errors.h"

namespace shardwright {
namespace {

using enum ShardingType;

// A batch of 10 has 10 bags and 50 ids.
TableConfig table_of(int64_t dim, DataType type = DataType::kInt8) {
  return model_of({{.name = "t",
                    .num_embeddings = 1000,
                    .embedding_dim = dim,
                    .data_type = type,
                    .pooling_factors = {5}}})
      .modules[0]
      .tables[0];
}

// `extra` is the cost of a bag, a packed value, a remote route, a missed row, a missed line and a
// remote shard.
std::unique_ptr<CostModel> inference(Serving serving, const std::array<double, 6>& extra = {}) {
  const CostConstants costs = {.shard_ns = 1000,
                               .bag_ns = extra[0],
                               .id_ns = 3,
                               .cache_line_ns = 7,
                               .value_ns = 0.5,
                               .packed_value_ns = extra[1],
                               .route_ns = 11,
                               .remote_route_ns = extra[2],
                               .write_gb_per_s = 4,
                               .miss_ns = extra[3],
                               .miss_line_ns = extra[4],
                               .cache_mb = 0,
                               .zipf_exponent = 0,
                               .intra_host_gb_per_s = 10,
                               .inter_host_gb_per_s = 2,
                               .intra_host_message_us = 13,
                               .inter_host_message_us = 17,
                               .call_ns = 0,
                               .remote_shard_ns = extra[5]};
  const Topology topology =
      complete_topology({.world_size = 4,
                         .local_world_size = serving == Serving::kLocal ? 4 : 2,
                         .serving = serving,
                         .costs = costs});
  return make_cost_model(CostModelKind::kInference, topology, model_of({table_of(60)}, 10));
}

constexpr Block kWhole = {.rows = 1000, .columns = 60};
constexpr Block kQuarter = {.rows = 250, .columns = 60};
constexpr double kLookupNs = 50 * (3 + 7 + 60 * 0.5);  // Rows of 64 bytes are one line each.
constexpr double kOutputBytes = 10 * 60 * 4;
constexpr double kFixedBytes = 32 + 8;  // The description of a lookup, and its first offset.
constexpr double kInputBytes = kFixedBytes + 50 * 4 + 10 * 8;

double ns(const ShardCost& cost) { return cost.compute_ms * 1e6; }

TEST(InferenceCost, ACpuInOneProcessHasNoTrafficAndNoPartialSums) {
  const auto costs = inference(Serving::kLocal);
  EXPECT_TRUE(costs->ranks_share_threads());
  EXPECT_EQ(costs->rank_cost(3).messages_ms, 0);
  const ShardCost whole = costs->shard_cost(table_of(60), kTableWise, kWhole);
  EXPECT_DOUBLE_EQ(ns(whole), 1000 + kLookupNs + kOutputBytes / 4);
  EXPECT_EQ(whole.traffic_bytes, 0);
  EXPECT_EQ(whole.bytes, 64'000);
  EXPECT_DOUBLE_EQ(ns(costs->shard_cost(table_of(60), kRowWise, kQuarter)),
                   1000 + (kLookupNs + 50 * 11 + kOutputBytes / 4) / 4);
  EXPECT_DOUBLE_EQ(ns(costs->replica_cost(table_of(60), {2, true}, 1)),
                   1000 + (kLookupNs + kOutputBytes / 4) / 2);
  EXPECT_EQ(ns(costs->shard_cost(table_of(60), kRowWise, {.columns = 60})), 0);
}

TEST(InferenceCost, PricesBagsPackedValuesRemoteRoutesAndMisses) {
  const auto added = [](Serving serving, const std::array<double, 6>& extra, const Block& block,
                        DataType type = DataType::kInt8) {
    const TableConfig table = table_of(60, type);
    return ns(inference(serving, extra)->shard_cost(table, kRowWise, block)) -
           ns(inference(serving)->shard_cost(table, kRowWise, block));
  };
  EXPECT_NEAR(added(Serving::kLocal, {2}, kWhole), 10 * 2, 1e-6);
  EXPECT_NEAR(added(Serving::kFrontEnd, {2}, kQuarter), 10 * 2, 1e-6);  // A sum for every bag.
  EXPECT_EQ(added(Serving::kLocal, {0, 2}, kWhole), 0);
  EXPECT_NEAR(added(Serving::kLocal, {0, 2}, kWhole, DataType::kInt4), 50 * 60 * 2, 1e-6);
  EXPECT_EQ(added(Serving::kLocal, {0, 0, 2}, kQuarter), 0);
  EXPECT_EQ(added(Serving::kSameBatch, {0, 0, 2}, kQuarter), 0);
  EXPECT_NEAR(added(Serving::kPerRank, {0, 0, 2}, kQuarter), 4 * 12.5 * 2, 1e-6);
  EXPECT_EQ(added(Serving::kLocal, {0, 0, 0, 0, 0, 2}, kWhole), 0);
  EXPECT_NEAR(added(Serving::kPerRank, {0, 0, 0, 0, 0, 2}, kQuarter), 3 * 2, 1e-6);
  // With no cache, every row and every line of the output misses.
  EXPECT_NEAR(added(Serving::kLocal, {0, 0, 0, 2, 3}, kWhole), 50 * (2 + 3) + kOutputBytes / 64 * 3,
              1e-6);
}

TEST(InferenceCost, APerRequestFeatureCostsItsOwnBags) {
  TableConfig table = table_of(60);
  table.batch_sizes = {2};  // Of the batch's 10.
  const ShardCost cost = inference(Serving::kFrontEnd)->shard_cost(table, kTableWise, kWhole);
  const double copies_ns = 2 * 0.8 * kOutputBytes / 4;  // The other 8 samples read and write.
  EXPECT_DOUBLE_EQ(ns(cost), 1000 + (kLookupNs + kOutputBytes / 4) / 5 + copies_ns);
  EXPECT_DOUBLE_EQ(cost.traffic_bytes,
                   kFixedBytes + (kInputBytes - kFixedBytes + kOutputBytes) / 5);
  EXPECT_DOUBLE_EQ(ns(inference(Serving::kLocal)->shard_cost(table, kTableWise, kWhole)), ns(cost));
}

TEST(InferenceCost, CountsTheCacheLinesThatRowsReallyTouch) {
  const auto costs = inference(Serving::kLocal);
  for (const DataType type : kDataTypes) {
    for (const int64_t dim : {1, 12, 36, 60, 64, 124, 128}) {
      const int64_t bytes = row_bytes(type, dim);
      double lines = 0;
      for (int64_t row = 0; row < 64; ++row) {
        const int64_t start = row * round_up(bytes, 4);
        const int64_t touched = (start + bytes - 1) / 64 - start / 64 + 1;
        lines += static_cast<double>(touched) / 64;
      }
      const auto columns = static_cast<double>(dim);
      EXPECT_NEAR(
          ns(costs->shard_cost(table_of(dim, type), kTableWise, {.rows = 1000, .columns = dim})),
          1000 + 50 * (3 + 7 * lines + 0.5 * columns) + 10 * columns, 1e-6)
          << name_of(type) << " x " << dim;
    }
  }
}

TEST(InferenceCost, PerRankServesEveryRanksBatch) {
  const auto costs = inference(Serving::kPerRank);
  const ShardCost whole = costs->shard_cost(table_of(60), kTableWise, kWhole);
  EXPECT_DOUBLE_EQ(ns(whole), 1000 + 4 * (kLookupNs + kOutputBytes / 4));
  EXPECT_DOUBLE_EQ(whole.traffic_bytes, 3 * (kInputBytes + kOutputBytes));
  // A row shard gets a quarter of the ids, but every bag's length, and returns every bag's sum.
  EXPECT_DOUBLE_EQ(costs->shard_cost(table_of(60), kRowWise, kQuarter).traffic_bytes,
                   3 * (kFixedBytes + 50 + 80 + kOutputBytes));
  const ShardCost replica = costs->replica_cost(table_of(60), {4, true}, 2);
  EXPECT_DOUBLE_EQ(ns(replica), 1000 + kLookupNs + kOutputBytes / 4);
  EXPECT_EQ(replica.traffic_bytes, 0);
  // Of the three other ranks, one is on this rank's host.
  EXPECT_DOUBLE_EQ(costs->rank_cost(1).ms_per_traffic_byte * 1e6, (1 / 10.0 + 2 / 2.0) / 3);
  EXPECT_DOUBLE_EQ(costs->rank_cost(1).messages_ms, 3 * 0.017);
}

TEST(InferenceCost, AFrontEndPaysByDistanceFromRankZero) {
  const auto costs = inference(Serving::kFrontEnd);
  EXPECT_DOUBLE_EQ(costs->shard_cost(table_of(60), kTableWise, kWhole).traffic_bytes,
                   kInputBytes + kOutputBytes);
  EXPECT_EQ(costs->rank_cost(0).ms_per_traffic_byte, 0);
  EXPECT_DOUBLE_EQ(costs->rank_cost(1).ms_per_traffic_byte * 1e6, 1 / 10.0);
  EXPECT_DOUBLE_EQ(costs->rank_cost(2).ms_per_traffic_byte * 1e6, 1 / 2.0);
  EXPECT_DOUBLE_EQ(ns(costs->replica_cost(table_of(60), {4, true}, 0)),
                   1000 + kLookupNs + kOutputBytes / 4);
  EXPECT_EQ(ns(costs->replica_cost(table_of(60), {4, true}, 1)), 0);
}

TEST(InferenceCost, ASharedBatchSendsOutputsToAllAndNoIds) {
  const auto costs = inference(Serving::kSameBatch);
  EXPECT_DOUBLE_EQ(costs->shard_cost(table_of(60), kTableWise, kWhole).traffic_bytes,
                   3 * kOutputBytes);
  EXPECT_DOUBLE_EQ(ns(costs->shard_cost(table_of(60), kRowWise, kQuarter)),
                   1000 + kLookupNs / 4 + 50 * 11 + kOutputBytes / 4);
  EXPECT_DOUBLE_EQ(costs->rank_cost(0).messages_ms, 2 * 0.017);
}

TEST(InferenceCost, NarrowOutputsHalveTrafficButNotPartialSums) {
  Topology topology = gpu_ranks(2);
  topology.serving = Serving::kSameBatch;
  topology.output_dtype = ScalarType::kFloat16;
  const auto costs =
      make_cost_model(CostModelKind::kInference, topology, model_of({table_of(60)}, 10));
  EXPECT_DOUBLE_EQ(costs->shard_cost(table_of(60), kTableWise, kWhole).traffic_bytes,
                   kOutputBytes / 2);
  EXPECT_DOUBLE_EQ(costs->shard_cost(table_of(60), kRowWise, kQuarter).traffic_bytes, kOutputBytes);
}

TEST(InferenceCost, RefusesConstantsOutOfRange) {
  EXPECT_TRUE(mentions_all(refusal([] { complete_topology({.costs = {.id_ns = -1}}); }),
                           {"costs.id_ns is -1"}));
  EXPECT_TRUE(mentions_all(refusal([] { complete_topology({.costs = {.write_gb_per_s = 0}}); }),
                           {"costs.write_gb_per_s is 0"}));
}

// The expected values come from TorchRec 1.9.2's estimators, through
// bench/planner/torchrec_planner.py.
TEST(TorchRecCost, AgreesWithTorchRec) {
  struct Case {
    int world_size;
    DataType type;
    ShardingType sharding;
    Block block;
    double ms;
    int64_t bytes;
  };
  constexpr Case kCases[] = {
      {4, DataType::kInt8, kTableWise, {0, 0, 1001, 160}, 0.00371127174450801, 164164},
      {4, DataType::kInt4, kColumnWise, {0, 0, 1001, 124}, 0.003262936495817624, 65166},
      {4, DataType::kInt4, kColumnWise, {0, 0, 1001, 36}, 0.0015181531525375852, 18919},
      {16, DataType::kInt8, kColumnWise, {0, 0, 1001, 132}, 0.11488844127858361, 135436},
      {16, DataType::kInt8, kColumnWise, {0, 0, 1001, 28}, 0.027104883121457382, 28729},
      {16, DataType::kInt2, kRowWise, {0, 0, 63, 160}, 0.12937420341648254, 2772},
      {16, DataType::kInt2, kRowWise, {0, 0, 56, 160}, 0.12937420341648254, 2464},
      {2, DataType::kInt8, kRowWise, {0, 0, 1001, 160}, 0.001203692419539593, 164164},
      {2, DataType::kInt8, kRowWise, {0, 0, 0, 160}, 0.001203692419539593, 0},
  };
  for (const Case& test : kCases) {
    const Model model = model_of({{.name = "t",
                                   .num_embeddings = 1001,
                                   .embedding_dim = 160,
                                   .data_type = test.type,
                                   .pooling_factors = {0.3, 7}}});
    const Topology topology = complete_topology({.world_size = test.world_size,
                                                 .local_world_size = 8,
                                                 .compute_device = DeviceType::kCuda});
    const auto costs = make_cost_model(CostModelKind::kTorchRec, topology, model);
    const ShardCost cost = costs->shard_cost(model.modules[0].tables[0], test.sharding, test.block);
    EXPECT_NEAR(cost.compute_ms + cost.traffic_bytes * costs->rank_cost(0).ms_per_traffic_byte,
                test.ms, test.ms * 1e-12);
    EXPECT_EQ(cost.bytes, test.bytes);
  }
}

}  // namespace
}  // namespace shardwright
