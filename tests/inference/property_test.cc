// Seeded random models, plans and batches. A failure names its seed.

#include <algorithm>
#include <cstring>

#include <gtest/gtest.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/core/batch_shape.h"
#include "shardwright/core/footprint.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/inference/choose_types.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/shard.h"
#include "shardwright/planner/planner.h"
#include "shardwright/quant/cpu/instruction_sets.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/random_problem.h"

namespace shardwright {
namespace {

template <typename Property>
void for_seeds(int first, int count, const Property& property) {
  for (int seed = first; seed < first + count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const Model model = draw_model(random);
    property(model, RandomWeights(model, seed), random);
  }
}

ShardedModel shard_at_random(const Model& model, const WeightSource& weights, Random& random) {
  ShardOptions options;
  options.sharding_plan = draw_plan(model, static_cast<int>(random.between(1, 5)), random);
  const auto threads = static_cast<int>(random.between(1, 7));
  options.runtime.executor = threads == 2 ? make_thread_pool(2) : backwards_executor(threads);
  return shard_quant_model(model, weights, options).model;
}

std::string bytes_of(const TensorView& view) {
  const Tensor copy = contiguous_copy(view);
  return {copy.view.as<char>(), static_cast<size_t>(copy.view.size_bytes())};
}

// Each output's bytes, with `more`'s rows after its own.
std::vector<std::string> bytes_of(const Outputs& outputs, const Outputs* more = nullptr) {
  std::vector<std::string> result;
  for (const NamedOutput& output : outputs.named()) {
    result.push_back(bytes_of(output.values) +
                     (more != nullptr ? bytes_of(more->at(output.full_name).values) : ""));
  }
  return result;
}

TEST(Property, NoPlanChangesTheAnswerOnAnyInstructionSet) {
  int first_seed = 0;
  for (const std::string& name : supported_instruction_sets()) {
    SCOPED_TRACE(name);
    force_instruction_set(name);
    for_seeds(first_seed += 1000, 150, [](const Model& model, const auto& weights, Random& random) {
      const ShardedModel sharded =
          shard_at_random(model, weights, random).select(draw_outputs(model, random));
      for (int call = 0; call < 2; ++call) {  // The second has its keys in another order.
        const Batch batch = draw_batch(model, random);
        expect_unsharded(model, weights, batch, sharded.forward(batch));
      }
    });
  }
  force_instruction_set(supported_instruction_sets().front());
}

TEST(Property, EveryProposedPlanRunsAndTakesItsCountedBytes) {
  int planned = 0;
  for_seeds(0, 500, [&](const Model& drawn, const auto& weights, Random& random) {
    Model model = drawn;
    if (random.chance(0.2)) model = choose_data_types(model, weights, 0.1, *backwards_executor(1));
    model.batch_size = 2;
    Topology topology{.world_size = static_cast<int>(random.between(1, 4)),
                      .compute_device = static_cast<DeviceType>(random.between(0, 1)),
                      .serving = static_cast<Serving>(random.between(0, 3))};
    if (random.chance(0.5)) topology.memory_bytes = {random.between(5'000, 60'000)};
    const PlanResult result = plan_model(model, complete_topology(topology), {.effort = 0.05});
    if (!result.plan) return;
    ++planned;
    topology.compute_device = DeviceType::kCpu;
    const ShardedModel sharded =
        ShardedModel::load(model, topology, *result.plan, weights, {.threads = 1});
    const std::vector<Footprint> counted = rank_footprints(
        model, sharded.topology(), place_plan(model, sharded.topology(), *result.plan));
    EXPECT_TRUE(std::ranges::equal(sharded.rank_bytes(), counted, {}, {}, &Footprint::table_bytes));
    Batch batch = draw_batch(model, random);
    while (measure_batch(batch).samples > 20) batch = draw_batch(model, random);
    expect_unsharded(model, weights, batch, sharded.forward(batch));
  });
  EXPECT_GT(planned, 350);
}

TEST(Property, ShardsCanBeShardedAnew) {
  for_seeds(5000, 100, [](const Model& model, const auto& weights, Random& random) {
    const ShardedModel first = shard_at_random(model, weights, random);
    const ShardedModel second = shard_at_random(first.model(), *first.weights(), random);
    const Batch batch = draw_batch(model, random);
    EXPECT_TRUE(bytes_of(first.forward(batch)) == bytes_of(second.forward(batch)));
  });
}

TEST(Property, ACallersBufferGetsTheSameValuesAndNothingElse) {
  for_seeds(6000, 100, [](const Model& model, const auto& weights, Random& random) {
    const ShardedModel sharded =
        shard_at_random(model, weights, random).select(draw_outputs(model, random));
    const Batch batch = draw_batch(model, random);
    const Outputs expected = sharded.forward(batch);
    const std::vector<int64_t> rows = sharded.output_rows(batch);
    std::vector<Tensor> buffers;
    std::vector<MutableTensorView> slices;
    for (size_t m = 0; m < rows.size(); ++m) {
      const int64_t columns = sharded.layout().matrices[m].columns;
      Tensor& buffer =
          buffers.emplace_back(Tensor::matrix(sharded.layout().dtype, rows[m], columns + 3));
      std::memset(buffer.view.data, 0xff, buffer.view.size_bytes());  // NaN.
      if (random.chance(0.3)) buffer.view.strides = {1, rows[m]};
      slices.push_back(buffer.view.slice_columns(1, columns));
    }
    sharded.forward_into(batch, slices);
    for (size_t m = 0; m < rows.size(); ++m) {
      EXPECT_TRUE(bytes_of(slices[m]) == bytes_of(expected.matrices[m].values.view));
      const std::string margins =
          bytes_of(buffers[m].view.slice_columns(0, 1)) +
          bytes_of(buffers[m].view.slice_columns(slices[m].columns() + 1, 2));
      EXPECT_EQ(margins.find_first_not_of('\xff'), std::string::npos);
    }
  });
}

TEST(Property, RearrangingABatchKeepsItsMeaning) {
  for_seeds(7000, 100, [](const Model& model, const auto& weights, Random& random) {
    const ShardedModel sharded = shard_at_random(model, weights, random);
    const std::vector<Batch> batches = {draw_batch(model, random), draw_batch(model, random)};
    const Outputs first = sharded.forward(batches[0]);
    const Outputs second = sharded.forward(batches[1]);
    EXPECT_TRUE(bytes_of(sharded.forward(concat_batches(batches))) == bytes_of(first, &second));
    EXPECT_TRUE(bytes_of(sharded.forward(expand_batch(batches[0]))) == bytes_of(first));

    std::vector<size_t> reversed;
    for (size_t k = batches[0].keys.size(); k-- > 0;) reversed.push_back(k);
    EXPECT_TRUE(bytes_of(sharded.forward(permute_keys(batches[0], reversed))) == bytes_of(first));
  });
}

}  // namespace
}  // namespace shardwright
