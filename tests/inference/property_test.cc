// Seeded random models, plans and batches. A failure names its seed.

#include <algorithm>
#include <array>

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
#include "shardwright/sharding/store/resident_weights.h"
#include "shardwright/tests/inference/output_bytes.h"
#include "shardwright/tests/support/batch_steps.h"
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

// Each output's bytes, with `more`'s rows after its own.
std::vector<std::string> bytes_of(const Outputs& outputs, const Outputs* more = nullptr) {
  std::vector<std::string> result;
  for (const NamedOutput& output : outputs.named()) {
    result.push_back(raw_bytes(output.values) +
                     (more != nullptr ? raw_bytes(more->at(output.full_name).values) : ""));
  }
  return result;
}

// Equal ids get equal weights.
Batch make_weighted_batch(const std::vector<KeyBags>& keys) {
  Batch batch = make_batch(keys);
  std::vector<float> weights(batch.values.size());
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    weights[i] = 0.3F * static_cast<float>(index_at(batch.values, i) - 5);
  }
  batch.weights = batch.own(std::move(weights));
  return batch;
}

// Each rank's rows, remappings and position weights lie apart, and within the bytes that it counts.
void expect_shards_lie_within_counted_bytes(const ShardedModel& sharded,
                                            const WeightSource& source) {
  const Model& model = sharded.model();
  const Placement placement = place_plan(model, sharded.topology(), sharded.plan());
  const ResidentWeights weights(model, sharded.topology(), placement, source,
                                {*backwards_executor(1)});
  std::vector<std::vector<std::pair<const std::byte*, const std::byte*>>> extents(
      sharded.topology().world_size);
  for (const ResidentTable& table : weights.tables()) {
    const TableConfig& config = *table.table.config;
    for (const ResidentShard& part :
         table.shares_rows ? std::span<const ResidentShard>() : table.shards) {
      const auto add = [&](const void* start, int64_t bytes) {
        const auto* begin = static_cast<const std::byte*>(start);
        if (bytes > 0) extents[part.shard.rank].emplace_back(begin, begin + bytes);
      };
      for (int64_t row = 0; row < part.shard.rows; ++row) {
        add(part.rows(part.shard.row_offset + row, 1).data,
            row_bytes(config.type(), part.shard.columns));
      }
      if (table.has_remapping)
        add(part.remapping(config).data, part.remapping(config).size_bytes());
      for (size_t f = 0; f < config.feature_names.size(); ++f) {
        add(part.position_weights(config, f).data(), config.position_weight_count(f) * 4);
      }
    }
  }
  for (size_t rank = 0; rank < extents.size(); ++rank) {
    if (extents[rank].empty()) continue;
    std::ranges::sort(extents[rank]);
    const auto overlaps = [](const auto& a, const auto& b) { return a.second > b.first; };
    EXPECT_EQ(std::ranges::adjacent_find(extents[rank], overlaps), extents[rank].end());
    EXPECT_LE(extents[rank].back().second - extents[rank].front().first,
              sharded.rank_bytes()[rank]);
  }
}

// Past 4 MiB, whole cache lines of the output bypass the cache. Here some tables' columns start on
// a line and some do not, and bags of one id alternate with longer ones.
TEST(Property, ALargeOutputHasTheBytesOfItsHalves) {
  std::vector<TableConfig> tables;
  for (const int64_t dim : {128, 16, 88, 8, 20, 64, 12, 176}) {
    tables.push_back({.name = "t" + std::to_string(tables.size()),
                      .num_embeddings = 50,
                      .embedding_dim = dim,
                      .data_type = kDataTypes[tables.size() % kDataTypes.size()]});
  }
  const Model model = complete_model({{{.tables = tables}}});
  Random random(1);
  std::array<std::vector<KeyBags>, 3> keys;  // Two halves, and the whole.
  for (size_t t = 0; t < tables.size(); ++t) {
    for (std::vector<KeyBags>& part : keys) part.push_back({tables[t].name});
    for (int sample = 0; sample < 2200; ++sample) {
      std::vector<int64_t> bag(t % 2 == 0 ? 1 : random.between(0, 3));
      for (int64_t& id : bag) id = random.between(0, 49);
      keys[sample / 1100].back().bags.push_back(bag);
      keys[2].back().bags.push_back(bag);
    }
  }
  const ShardedModel sharded = shard_quant_model(model, RandomWeights(model, 1)).model;
  for (const std::string& name : supported_instruction_sets()) {
    force_instruction_set(name);
    const Outputs second = sharded.forward(make_batch(keys[1]));
    EXPECT_TRUE(bytes_of(sharded.forward(make_batch(keys[2]))) ==
                bytes_of(sharded.forward(make_batch(keys[0])), &second))
        << name;
  }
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
    expect_shards_lie_within_counted_bytes(sharded, weights);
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
    expect_same_in_buffers(sharded, batch, /*column_major=*/random.chance(0.3));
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

TEST(Property, SplittingABatchKeepsEachKeysBags) {
  for_seeds(8000, 100, [](const Model& model, const auto& /*weights*/, Random& random) {
    const Batch batch = draw_batch(model, random);
    const auto cut = static_cast<size_t>(random.between(0, std::ssize(batch.keys)));
    const Batch whole = expand_batch(batch);
    std::vector<std::string> keys;
    for (const Batch& part : split_keys(batch, std::array{cut, batch.keys.size() - cut})) {
      for (const std::string& key : part.keys) {
        keys.push_back(key);
        EXPECT_EQ(bags_of(part, key), bags_of(whole, key)) << key;
      }
    }
    EXPECT_EQ(keys, batch.keys);
  });
}

TEST(Property, BroadcastRequestsGiveTheAnswersOfRepeatedBags) {
  for_seeds(9000, 100, [](const Model& model, const auto& weights, Random& random) {
    const Batch drawn = draw_batch(model, random);
    std::vector<int64_t> candidates(std::min<int64_t>(measure_batch(drawn).samples, 6));
    for (int64_t& count : candidates) count = random.between(0, 4);

    std::vector<std::string> request_keys;
    std::vector<KeyBags> once;
    std::vector<KeyBags> repeated;
    for (const std::string& key : drawn.keys) {
      const Bags source = bags_of(drawn, key);
      const bool per_request = random.chance(0.5);
      Bags bags;
      for (size_t r = 0; r < candidates.size(); ++r) {
        for (int64_t c = 0; c < candidates[r]; ++c) {
          bags.push_back(source[per_request ? r : random.between(0, std::ssize(source) - 1)]);
        }
      }
      repeated.push_back({key, bags});
      if (per_request) {
        request_keys.push_back(key);
        bags.assign(source.begin(), source.begin() + std::ssize(candidates));
      }
      once.push_back({key, bags});
    }
    const Batch shared = broadcast_requests(make_weighted_batch(once), request_keys, candidates);
    expect_unsharded(model, weights, make_weighted_batch(repeated),
                     shard_at_random(model, weights, random).forward(shared));
  });
}

}  // namespace
}  // namespace shardwright
