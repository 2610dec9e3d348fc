// Every reader gets changed copies of the files of version 1, and whatever it accepts is put to
// use. A file must be refused with a printable message, or give the right answer.
//
// SHARDWRIGHT_FUZZ_ROUNDS sets the copies of each file, and SHARDWRIGHT_FUZZ_SEED which they are.

#include <algorithm>
#include <cstdlib>
#include <functional>

#include <gtest/gtest.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/formats/batch_file.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/formats/topology_json.h"
#include "shardwright/inference/checkpoint.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/shard.h"
#include "shardwright/tests/fuzz/mutate.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

namespace fs = std::filesystem;

int64_t setting(const char* name, int64_t otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoll(text);
}

// Thrown for a valid file that is slow to read, as all its changed copies would be.
struct DeadEnd : std::exception {};

// A file that was accepted is often changed further, so that changes pile up.
void fuzz(const std::string& name, const std::function<void(const fs::path&)>& use) {
  const ScratchFolder folder;
  fs::copy(version_1_file(""), folder / "");
  const std::string donor = contents_of(version_1_file("config.json"));
  std::vector<std::string> accepted = {contents_of(version_1_file(name))};
  ASSERT_NO_THROW(use(folder / name));
  const int64_t rounds = setting("SHARDWRIGHT_FUZZ_ROUNDS", 1000);
  Random random(setting("SHARDWRIGHT_FUZZ_SEED", 1));
  for (int64_t round = 0; round < rounds && !testing::Test::HasFailure(); ++round) {
    std::string bytes = accepted[random.chance(0.1) ? 0
                                                    : random.between(std::ssize(accepted) * 9 / 10,
                                                                     std::ssize(accepted) - 1)];
    do {
      bytes = (name.ends_with(".json") ? mutate_json : mutate_safetensors)(bytes, donor, random);
    } while (random.chance(0.25));
    SCOPED_TRACE(name + ", round " + std::to_string(round) + ": " + printable(bytes));
    fs::remove(folder / name);
    try {
      use(folder.write(name, bytes));
      accepted.push_back(bytes);
    } catch (const DeadEnd&) {
      continue;
    } catch (const Error& error) {
      EXPECT_TRUE(error.kind() == ErrorKind::kInvalidInput || error.kind() == ErrorKind::kNoPlan)
          << error.what();
      std::string message = error.what();
      std::erase(message, '\n');
      EXPECT_EQ(printable(message), message);
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
  }
  EXPECT_GT(std::ssize(accepted), rounds / 50) << name;
  EXPECT_LT(std::ssize(accepted), rounds * 9 / 10) << name;
}

Model served_model() { return read_config(version_1_file("quantized.safetensors")).model; }

bool is_small(const Model& model) {
  return std::ranges::all_of(list_tables(model), [&](TableRef ref) {
    const TableConfig& table = *ref.config;
    return table.num_embeddings < 1000 && table.embedding_dim < 100 &&
           std::ranges::max(table.pooling_factors) < 100 &&
           std::ranges::all_of(table.max_feature_lengths, [](int64_t n) { return n < 1000; });
  });
}

Batch small_batch(Model model) {
  model.batch_size = 3;
  return make_random_batch(model, {.vary_lengths = true});
}

void serve(const Model& model, const WeightSource& weights, ShardOptions options,
           const Batch& batch) {
  options.planner.effort = 0.001;
  options.runtime.threads = 1;
  const ShardedModel sharded = shard_quant_model(model, weights, options).model;
  if (sharded.output_rows(batch).front() > 1000) return;
  const Outputs outputs = sharded.forward(batch);
  // An infinite weight gives NaN, which equals nothing.
  for (int64_t i = 0; batch.weights && i < batch.weights->rows(); ++i) {
    if (!(std::abs(float_at(*batch.weights, i)) < 1e6)) return;
  }
  expect_unsharded(model, weights, batch, outputs);
}

// Plans if that is quick, and serves if that is too.
void plan_and_serve(const Model& model, Topology topology) {
  if (list_tables(model).size() > 40 || complete_topology(topology).world_size > 40) return;
  const ShardingPlan plan =
      choose_plan(model, {.topology = topology, .planner = {.effort = 0.001}});
  EXPECT_EQ(check_plan(model, topology_for_plan(topology, plan), plan).violations,
            std::vector<std::string>());
  if (!is_small(model)) return;
  topology.compute_device = DeviceType::kCpu;
  topology.serving = Serving::kLocal;
  serve(model, RandomWeights(model, 1), {topology, plan}, small_batch(model));
}

void use_checkpoint(const fs::path& path) {
  const SafetensorsFile file(path);
  for (const TensorSpec& tensor : file.tensors()) {
    std::vector<std::byte> bytes(tensor.size_bytes);
    file.read_bytes(tensor.name, 0, bytes);
  }
  const Model model = reconcile_with_checkpoint(served_model(), file);
  serve(model, file, {.sharding_plan = read_plan(version_1_file("served_plan.json"))},
        small_batch(model));
}

TEST(Fuzz, Config) {
  for (const char* name : {"config.json", "served_config.json"}) {
    fuzz(name, [](const fs::path& path) {
      const auto [model, topology] = read_config(path);
      const Config again = parse_config(parse_json(format_config(model, topology), "the copy"));
      EXPECT_TRUE(again.model == model && again.topology == topology);
      if (list_tables(model).size() > 1000) throw DeadEnd();
      plan_and_serve(model, topology);
    });
  }
}

TEST(Fuzz, Topology) {
  fuzz("topology.json", [model = served_model()](const fs::path& path) {
    const Topology topology = read_topology(path);
    EXPECT_TRUE(parse_topology(parse_json(format_topology(topology), "the copy")) == topology);
    plan_and_serve(model, topology);
  });
}

TEST(Fuzz, Plan) {
  const Model model = served_model();
  fuzz("served_plan.json", [&](const fs::path& path) {
    const ShardingPlan plan = read_plan(path);
    const Topology topology = topology_for_plan({}, plan);
    EXPECT_TRUE(parse_plan(parse_json(format_plan(plan, topology), "the copy")) == plan);
    place_plan(model, topology, plan);
    if (topology.world_size > 40) return;
    serve(model, RandomWeights(model, 1), {.sharding_plan = plan}, small_batch(model));
  });
}

TEST(Fuzz, Checkpoint) {
  for (const char* name : {"float.safetensors", "quantized.safetensors"}) {
    fuzz(name, use_checkpoint);
  }
}

TEST(Fuzz, Index) { fuzz("split.safetensors.index.json", use_checkpoint); }

Model history_model() {
  return complete_model(
      {{{.tables =
             {{.name = "history", .num_embeddings = 9, .embedding_dim = 3, .is_weighted = true}}},
        {"ec", ModuleKind::kSequence, {{"history", 9, 2}}}}});
}

TEST(Fuzz, Batch) {
  const Model model = history_model();
  for (const char* name : {"batch.json", "batch.safetensors"}) {
    fuzz(name, [&](const fs::path& path) {
      serve(model, RandomWeights(model, 1), {}, read_batch(path));
    });
  }
}

TEST(Finding, WeightsThatUnderflowAreWithinTheReferencesBound) {
  const Model model = history_model();
  const Batch batch = make_batch(
      {{"history", {{1}, {2, 3}, {4}}, {{0x1p-149F}, {0x1p-140F, 0x1p-145F}, {0x1p-126F}}}});
  for (const ScalarType type :
       {ScalarType::kFloat32, ScalarType::kFloat16, ScalarType::kBFloat16}) {
    serve(model, RandomWeights(model, 1), {.topology = {.output_dtype = type}}, batch);
  }
}

}  // namespace
}  // namespace shardwright
