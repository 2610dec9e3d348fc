// One suite for every store, and what any service and any plan promise.

#include <algorithm>

#include <gtest/gtest.h>

#include "shardwright/core/plan_check.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/quantize.h"
#include "shardwright/inference/verify.h"
#include "shardwright/sharding/cpu/cpu_runner.h"
#include "shardwright/sharding/cpu/cpu_shard_service.h"
#include "shardwright/sharding/cuda/gpu_runner.h"
#include "shardwright/sharding/store/resident_source.h"
#include "shardwright/sharding/store/row_update.h"
#include "shardwright/tests/support/edited_weights.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/random_problem.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

struct StoreKind {
  const char* name;
  DeviceType device;
  bool spills = false;
  FileOptions files;
};

Version load(const StoreKind& kind, const Model& model, const ShardingPlan& plan,
             const WeightSource& source) {
  return load_version({model, {.compute_device = kind.device}, plan, source},
                      {.executor = backwards_executor(1), .files = kind.files});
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

INSTANTIATE_TEST_SUITE_P(
    , Store,
    testing::Values(
        StoreKind{"host_arena", DeviceType::kCpu}, StoreKind{"gpu_arena", DeviceType::kCuda},
        StoreKind{"disk", DeviceType::kCpu, true},
        StoreKind{"disk_by_pread", DeviceType::kCpu, true, {.disk_reader = DiskReader::kPread}},
        StoreKind{"mapped", DeviceType::kCpu, false, {.mmap = true}},
        StoreKind{"mapped_and_disk", DeviceType::kCpu, true, {.mmap = true}},
        StoreKind{"host_behind_gpu", DeviceType::kCuda, true}),
    [](const auto& test) { return test.param.name; });

TEST_P(Store, GivesTheUnshardedAnswerBeforeAndAfterUpdates) {
  const ScratchFolder folder;
  const auto mutex = std::make_shared<PhaseFairMutex>();
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const Model model = draw_model(random);
    ShardingPlan plan = draw_plan(model, 3, random);
    if (GetParam().spills) plan = with_spill(model, plan, GetParam().device, random);
    EditedWeights source(model, seed);
    quantize_checkpoint(model, source, folder / "model", {.split = seed % 3 == 0, .threads = 1});
    const std::string written = contents_of(folder / "model");
    const auto version = std::make_shared<const Version>(
        load(GetParam(), model, plan, SafetensorsFile(folder / "model")));
    const std::vector<bool> reordered = GetParam().device == DeviceType::kCuda
                                            ? reordered_tables(model, plan)
                                            : std::vector<bool>();
    for (int step = 0; step < 3; ++step) {
      const Batch batch = draw_batch(model, random);
      expect_unsharded(model, source, batch, look_up(*version, draw_outputs(model, random), batch),
                       reordered);
      const FloatRows rows = draw_rows(model, 50, random);
      StagedRows staged(*version->weights);
      EXPECT_EQ(staged.add(quantize_update(model, rows.name(), view_of(rows.ids), rows.rows())),
                source.edit(rows));
      staged.finish();
      staged.write();
    }
    const auto fresh = std::make_shared<const Version>(
        load({"", DeviceType::kCpu}, model, draw_plan(model, 1, random), source));
    EXPECT_TRUE(contents_of(*as_weight_source(version, mutex)) ==
                contents_of(*as_weight_source(fresh, mutex)));
    EXPECT_TRUE(contents_of(folder / "model") == written);
  }
}

TEST(ShardService, ServesOnlyItsOwnVersionAndOnlyInTime) {
  const Model model = complete_model({{{"ec", ModuleKind::kSequence, {{"t", 9, 4}}}}});
  const Version version =
      load({"", DeviceType::kCpu}, model, {{{"ec", "t", ShardingType::kTableWise, {0}}}},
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
