#include "shardwright/tests/fuzz/targets.h"

#include <algorithm>
#include <array>
#include <cstring>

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
#include "shardwright/sharding/cpu/cpu_shard_service.h"
#include "shardwright/tests/fuzz/request_targets.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

namespace fs = std::filesystem;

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

bool use_checkpoint(const fs::path& path) {
  const SafetensorsFile file(path);
  for (const TensorSpec& tensor : file.tensors()) {
    std::vector<std::byte> bytes(tensor.size_bytes);
    file.read_bytes(tensor.name, 0, bytes);
  }
  const Model model = reconcile_with_checkpoint(served_model(), file);
  serve(model, file, {.sharding_plan = read_plan(version_1_file("served_plan.json"))},
        small_batch(model));
  return true;
}

bool use_config(const fs::path& path) {
  const auto [model, topology] = read_config(path);
  const Config again = parse_config(parse_json(format_config(model, topology), "the copy"));
  EXPECT_TRUE(again.model == model && again.topology == topology);
  if (list_tables(model).size() > 1000) return false;
  plan_and_serve(model, topology);
  return true;
}

bool use_topology(const fs::path& path) {
  static const Model model = served_model();
  const Topology topology = read_topology(path);
  EXPECT_TRUE(parse_topology(parse_json(format_topology(topology), "the copy")) == topology);
  plan_and_serve(model, topology);
  return true;
}

bool use_plan(const fs::path& path) {
  static const Model model = served_model();
  const ShardingPlan plan = read_plan(path);
  const Topology topology = topology_for_plan({}, plan);
  EXPECT_TRUE(parse_plan(parse_json(format_plan(plan, topology), "the copy")) == plan);
  place_plan(model, topology, plan);
  if (topology.world_size > 40) return true;
  serve(model, RandomWeights(model, 1), {.sharding_plan = plan}, small_batch(model));
  return true;
}

Model history_model() {
  return complete_model(
      {{{.tables =
             {{.name = "history", .num_embeddings = 9, .embedding_dim = 3, .is_weighted = true}}},
        {"ec", ModuleKind::kSequence, {{"history", 9, 2}}}}});
}

bool use_batch(const fs::path& path) {
  const Model model = history_model();
  const Batch batch = read_batch(path);
  for (const ScalarType type :
       {ScalarType::kFloat32, ScalarType::kFloat16, ScalarType::kBFloat16}) {
    serve(model, RandomWeights(model, 1), {.topology = {.output_dtype = type}}, batch);
  }
  return true;
}

// Rank 1's part of a model that has every kind of routing.
Version peer_version() {
  const Model model = complete_model(
      {{{.tables = {{.name = "a", .num_embeddings = 9, .embedding_dim = 3, .is_weighted = true},
                    {.name = "b",
                     .num_embeddings = 9,
                     .embedding_dim = 40,
                     .pooling = Pooling::kMean,
                     .data_type = DataType::kInt4,
                     .num_embeddings_post_pruning = 6}}},
        {"ec", ModuleKind::kSequence, {{"c", 9, 2}}},
        {"fp",
         ModuleKind::kPositionWeighted,
         {{.name = "d", .num_embeddings = 9, .embedding_dim = 4, .max_feature_lengths = {3}}}}}});
  const ShardingPlan plan{{{"ebc", "a", ShardingType::kColumnWise, {1, 0}},
                           {"ebc", "b", ShardingType::kRowWise, {0, 1}},
                           {"ec", "c", ShardingType::kRowWise, {0, 1}},
                           {"fp", "d", ShardingType::kTableWise, {1}}}};
  Version version{topology_for_plan({.serving = Serving::kPerRank}, plan)};
  Model stated = model;
  const RandomWeights source(model, 1);
  const std::vector<TableReader> readers = open_tables(stated, source);
  state_data_types(stated);
  const auto weights = std::make_shared<ResidentWeights>(stated, version.topology,
                                                         place_plan(model, version.topology, plan),
                                                         std::vector{false, true, false, false}, 1);
  weights->fill(readers, {*backwards_executor(1)});
  version.weights = weights;
  return version;
}

// The file has four uint16 (the lookups, the response's bytes, its skew, 0) and then the request.
// Each block is allocated by itself, so that AddressSanitizer sees any access beyond it.
bool use_peer_message(const fs::path& path) {
  static const Version version = peer_version();
  const std::string text = contents_of(path);
  std::span<const std::byte> rest = std::as_bytes(std::span(text));
  const auto take = [&](auto& values) {
    const std::span<std::byte> to = std::as_writable_bytes(std::span(values));
    if (rest.size() < to.size()) refuse("the message is cut short");
    std::ranges::copy(rest.first(to.size()), to.begin());
    rest = rest.subspan(to.size());
  };
  std::array<uint16_t, 4> sizes = {};
  take(sizes);
  std::vector<ShardLookup> lookups(sizes[0] % 16);
  take(lookups);
  const std::vector<std::byte> arrays(rest.begin(), rest.end());
  const size_t skew = sizes[2] % kResponseAlignment;
  std::vector<std::byte> response(skew + sizes[1]);
  const ShardRequest request{
      .lookups = lookups, .arrays = arrays, .response = std::span(response).subspan(skew)};
  try {
    CpuShardService(version, 1, *backwards_executor(3)).serve({&request, 1});
  } catch (const Error& error) {
    EXPECT_STREQ(error.what(), "the message from rank 0 is malformed");
    refuse("{}", error.what());
  }
  return true;
}

}  // namespace

std::span<const FuzzTarget> fuzz_targets() {
  static constexpr FuzzTarget kTargets[] = {{"config.json", use_config},
                                            {"served_config.json", use_config},
                                            {"topology.json", use_topology},
                                            {"served_plan.json", use_plan},
                                            {"float.safetensors", use_checkpoint},
                                            {"quantized.safetensors", use_checkpoint},
                                            {"split.safetensors.index.json", use_checkpoint},
                                            {"batch.json", use_batch},
                                            {"batch.safetensors", use_batch},
                                            {"peer_message", use_peer_message},
                                            {"http_request", use_http_request},
                                            {"grpc_request", use_grpc_request}};
  return kTargets;
}

FuzzRun::FuzzRun(const FuzzTarget& target) : target_(target) {
  fs::copy(version_1_file(""), folder_ / "");
}

FuzzRun::Outcome FuzzRun::operator()(std::string_view bytes) const {
  fs::remove(folder_ / target_.name);
  try {
    return target_.use(folder_.write(target_.name, bytes)) ? Outcome::kAccepted : Outcome::kSlow;
  } catch (const Error& error) {
    EXPECT_TRUE(error.kind() == ErrorKind::kInvalidInput || error.kind() == ErrorKind::kNoPlan)
        << error.what();
    std::string message = error.what();
    std::erase(message, '\n');
    EXPECT_EQ(printable(message), message);
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  return Outcome::kRefused;
}

}  // namespace shardwright
