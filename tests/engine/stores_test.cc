// One suite for every store, and what any service and any plan promise.

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include <gtest/gtest.h>

#include "shardwright/core/plan_check.h"
#include "shardwright/inference/verify.h"
#include "shardwright/quant/cpu/pool_rows.h"
#include "shardwright/quant/cpu/row_addresses.h"
#include "shardwright/sharding/cpu/cpu_runner.h"
#include "shardwright/sharding/cpu/cpu_shard_service.h"
#include "shardwright/sharding/cuda/gpu_runner.h"
#include "shardwright/sharding/store/row_update.h"
#include "shardwright/tests/support/edited_weights.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/random_problem.h"

namespace shardwright {
namespace {

// The strictest store that the contract allows. It lends a fresh copy of each row, spoils the copy
// when it is released, and expects a hint for every row.
class CopyingStore final : public ShardStore {
 public:
  explicit CopyingStore(const StoredShape& stored) : ShardStore(stored, false) {}
  ~CopyingStore() override { EXPECT_TRUE(lent_.empty()); }

  void prefetch(const TensorView& rows) const override {
    for (int64_t i = 0; i < rows.rows(); ++i) hinted_.insert(index_at(rows, i));
  }

  int64_t find_rows(const TensorView& rows, const std::byte** addresses,
                    float* weights) const override {
    const int64_t outside = base->find_rows(rows, addresses, weights);
    for (int64_t i = 0; i < rows.rows(); ++i) {
      EXPECT_TRUE(hinted_.contains(index_at(rows, i)));
      if (addresses[i] == zero_row()) continue;
      std::vector<std::byte> copy(shape().row_stride_bytes + kRowOverreadBytes);
      std::memcpy(copy.data(), addresses[i], shape().row_stride_bytes);
      addresses[i] = copy.data();
      lent_[addresses[i]] = std::move(copy);
    }
    return outside;
  }

  void release(std::span<const std::byte* const> addresses) const override {
    for (const std::byte* address : addresses) {
      if (address == zero_row()) continue;
      std::ranges::fill(lent_.at(address), std::byte{0xff});
      lent_.erase(address);
    }
  }

  Write prepare_write(std::vector<int64_t> rows, Tensor bytes) override {
    return base->prepare_write(std::move(rows), std::move(bytes));
  }

  std::unique_ptr<ShardStore> base;

 private:
  mutable std::set<int64_t> hinted_;
  mutable std::map<const std::byte*, std::vector<std::byte>> lent_;
};

struct StoreKind {
  const char* name;
  DeviceType device;
  bool is_copied;
};

Version load(const StoreKind& kind, const Model& model, const ShardingPlan& plan,
             const WeightSource& source) {
  Version version{topology_for_plan({.compute_device = kind.device}, plan)};
  version.placement = place_plan(model, version.topology, plan);
  const auto weights =
      std::make_shared<ResidentWeights>(model, version.topology, version.placement, source,
                                        ResidentWeights::LoadOptions{*backwards_executor(1)});
  for (size_t t = 0; kind.is_copied && t < weights->tables().size(); ++t) {
    for (size_t set = 0; set < weights->tables()[t].stores.size(); ++set) {
      auto store = std::make_unique<CopyingStore>(weights->tables()[t].stores[set]->shape());
      CopyingStore& copying = *store;
      copying.base = weights->replace_store(t, set, std::move(store));
    }
  }
  version.weights = weights;
  return version;
}

Outputs look_up(const Version& version, const OutputSpec& spec, const Batch& batch) {
  const ResidentWeights& weights = *version.weights;
  const auto layout =
      std::make_shared<OutputLayout>(lay_out_outputs(weights.model(), spec, ScalarType::kFloat32));
  const RuntimeOptions options{.executor = backwards_executor(3)};
  StatsRegistry registry(weights.model());
  std::deque<LookupPlan> plans;
  if (weights.gpus() == nullptr) {
    const auto pool = std::make_shared<OutputPool>(1);
    return CpuRunner(plans.emplace_back(weights.map(), layout, Caller{}),
                     {&weights, options, nullptr, *pool}, registry)
        .forward(batch, {});
  }
  for (int rank = 0; rank < version.topology.world_size; ++rank)
    plans.emplace_back(weights.map(), layout, Caller{rank});
  return to_host(GpuRunner(plans, version, options, nullptr, registry).forward(batch, {}));
}

class Store : public testing::TestWithParam<StoreKind> {};

INSTANTIATE_TEST_SUITE_P(, Store,
                         testing::Values(StoreKind{"host_arena", DeviceType::kCpu, false},
                                         StoreKind{"gpu_arena", DeviceType::kCuda, false},
                                         StoreKind{"not_resident", DeviceType::kCpu, true}),
                         [](const auto& test) { return test.param.name; });

TEST_P(Store, GivesTheUnshardedAnswerBeforeAndAfterAnUpdate) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const Model model = draw_model(random);
    const ShardingPlan plan = draw_plan(model, 3, random);
    EditedWeights source(model, seed);
    const Version version = load(GetParam(), model, plan, source);
    const std::vector<bool> reordered = GetParam().device == DeviceType::kCuda
                                            ? reordered_tables(model, plan)
                                            : std::vector<bool>();
    for (int step = 0; step < 2; ++step) {
      const Batch batch = draw_batch(model, random);
      expect_unsharded(model, source, batch, look_up(version, draw_outputs(model, random), batch),
                       reordered);
      const FloatRows rows = draw_rows(model, 50, random);
      StagedRows staged(*version.weights);
      EXPECT_EQ(staged.add(quantize_update(model, rows.name(), view_of(rows.ids), rows.rows())),
                source.edit(rows));
      staged.finish();
      staged.write();
    }
  }
}

TEST(ShardService, ServesOnlyItsOwnVersionAndOnlyInTime) {
  const Model model = complete_model({{{"ec", ModuleKind::kSequence, {{"t", 9, 4}}}}});
  const Version version =
      load({"", DeviceType::kCpu, true}, model, {{{"ec", "t", ShardingType::kTableWise, {0}}}},
           RandomWeights(model, 1));
  const auto executor = backwards_executor(1);
  const CpuShardService service(version, 0, *executor);
  const ShardLookup lookup{.ids = 2};
  alignas(8) const std::array<int32_t, 2> ids = {3, -1};
  std::array<float, 8> rows = {};
  rows.fill(7);
  ShardRequest request{.sender = 1,
                       .lookups = {&lookup, 1},
                       .arrays = std::as_bytes(std::span(ids)),
                       .response = std::as_writable_bytes(std::span(rows))};
  const auto serve = [&] { service.serve({&request, 1}); };

  ++version.id.updates;
  EXPECT_MENTIONS(outage(serve), "rank 1 asked for weights that rank 0 does not serve");
  request.version = version.id;
  request.deadline = std::chrono::steady_clock::now() - std::chrono::seconds(1);
  EXPECT_MENTIONS(outage(serve), "after its deadline");
  EXPECT_EQ(std::ranges::count(rows, 7), 8);
  request.deadline += std::chrono::hours(1);
  serve();
  EXPECT_EQ(std::ranges::count(rows, 7), 0);
  EXPECT_EQ(rows[7], 0);
}

TEST(LookupPlan, RoutesTablesThatNoMachineCouldHold) {
  const auto model = std::make_shared<const Model>(
      complete_model({{{.tables = {{"huge", int64_t{1} << 39, 64}, {"small", 10, 8}}}}}));
  const ShardingPlan plan{{{"ebc", "huge", ShardingType::kRowWise, {2, 1}},
                           {"ebc", "small", ShardingType::kReplicated, {1, 2}}}};
  const Topology topology = topology_for_plan({.serving = Serving::kFrontEnd}, plan);
  const LookupPlan lookups(
      std::make_shared<ShardMap>(
          map_shards(model, topology, place_plan(*model, topology, plan), {false, false}, false)),
      std::make_shared<OutputLayout>(lay_out_outputs(*model, {}, ScalarType::kFloat16)),
      {.rank = 0});
  ASSERT_EQ(lookups.sent.size(), 4);
  const ShardRouting& huge = lookups.outputs[0].routing();
  EXPECT_TRUE(huge.is_bucketized && huge.combine == Combine::kSum);
  EXPECT_EQ(huge.id_type, ScalarType::kInt64);
  EXPECT_EQ(huge.response_type, ScalarType::kFloat32);
  const OutputLookup& small = lookups.outputs[1];
  EXPECT_EQ(small.routing().id_type, ScalarType::kInt32);
  EXPECT_EQ(small.routing().response_type, ScalarType::kFloat16);
  EXPECT_EQ(small.routes[0].end_bag_of(10), 5);
  EXPECT_EQ(small.routes[1].first_bag_of(10), 5);
}

}  // namespace
}  // namespace shardwright
