#include "shardwright/inference/shard.h"

#include <functional>
#include <memory>

#include "shardwright/comm/rendezvous.h"
#include "shardwright/comm/round.h"
#include "shardwright/comm/together.h"
#include "shardwright/core/error.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/checkpoint.h"
#include "shardwright/planner/planner.h"

namespace shardwright {
namespace {

// What a rank starts from. One that is not the source may have no model yet.
struct Inputs {
  std::optional<Model> model;
  const WeightSource* weights = &no_weights();
  std::unique_ptr<SafetensorsFile> file;

  void open(const std::filesystem::path& checkpoint) {
    file = std::make_unique<SafetensorsFile>(checkpoint);
    weights = file.get();
  }
};

// The source's checkpoint may state the model, or types that the others' config leaves open.
void learn_from_source(const std::string& config, std::optional<Model>& model) {
  if (config.empty()) return;  // The ranks disagree on the source, which loading will report.
  Model theirs = parse_config(parse_json(config, "the source rank's config")).model;
  if (!model) model = theirs;
  for (size_t m = 0; m < std::min(model->modules.size(), theirs.modules.size()); ++m) {
    std::vector<TableConfig>& tables = model->modules[m].tables;
    for (size_t t = 0; t < std::min(tables.size(), theirs.modules[m].tables.size()); ++t) {
      if (!tables[t].data_type) tables[t].data_type = theirs.modules[m].tables[t].data_type;
    }
  }
}

// In a group every overload takes the same rounds, so that ranks may use different ones.
ShardResult shard(const std::function<void(Inputs&)>& prepare, ShardOptions options) {
  const GroupOptions& group = options.runtime.group;
  Inputs inputs;
  ShardingPlan plan;
  if (Communicator* communicator = group.communicator.get()) {
    std::string config;
    together(*communicator, "load", [&](const GiveUpCheck& /*check*/) {
      check_group_options(group);
      prepare(inputs);
      if (group.source_rank == communicator->rank())
        config = format_config(complete_model(*inputs.model));
    });
    config = Round(*communicator, "load").gather_text(config)[group.source_rank.value_or(0)];
    // Hosts may differ in size, but all ranks must plan alike.
    const HeaderPayload on_host{launcher_ranks_on_host(communicator->world_size()).value_or(0)};
    const int64_t on_first_host = Round(*communicator, "load").exchange_headers(on_host)[0][0];
    if (options.topology.local_world_size == 0)
      options.topology.local_world_size = static_cast<int>(on_first_host);
    together(*communicator, "load", [&](const GiveUpCheck& /*check*/) {
      if (!group.reads_weights()) learn_from_source(config, inputs.model);
      if (!inputs.model) refuse("the ranks name different source ranks");
      plan = choose_plan(*inputs.model, options);
    });
  } else {
    prepare(inputs);
    plan = choose_plan(*inputs.model, options);
  }
  ShardedModel sharded = ShardedModel::load(*inputs.model, options.topology, plan, *inputs.weights,
                                            with_checkpoint_reader(options.runtime));
  return {std::move(sharded), std::move(plan)};
}

}  // namespace

RuntimeOptions with_checkpoint_reader(RuntimeOptions options) {
  if (!options.find_plan) {
    options.find_plan = [](const Model& model, const Topology& topology) {
      return choose_plan(model, {topology});
    };
  }
  if (options.open_checkpoint) return options;
  options.open_checkpoint = [](const std::filesystem::path& checkpoint, const Model& model) {
    auto file = std::make_shared<const SafetensorsFile>(checkpoint);
    reconcile_for_reload(model, *file);
    return file;
  };
  return options;
}

ShardingPlan choose_plan(const Model& model, const ShardOptions& options) {
  const Model completed = complete_model(model);
  const Topology stated = topology_for_group(options.topology, options.runtime.group);
  if (const std::optional<ShardingPlan>& supplied = options.sharding_plan) {
    const Topology topology = topology_for_plan(stated, *supplied);
    ShardingPlan plan = to_plan(completed, topology, place_plan(completed, topology, *supplied));
    plan.estimate = supplied->estimate;
    plan.topology = supplied->topology;
    plan.batch_size = supplied->batch_size;
    plan.fleet = supplied->fleet;
    return plan;
  }
  PlanResult result =
      plan_model(completed, topology_for_options(stated, options.planner), options.planner);
  if (!result.plan) fail(ErrorKind::kNoPlan, "{}", describe_no_plan(result));
  return *std::move(result.plan);
}

ShardResult shard_quant_model(const Model& model, const WeightSource& weights,
                              const ShardOptions& options) {
  return shard([&](Inputs& inputs) { inputs = {model, &weights}; }, options);
}

ShardResult shard_quant_model(const Model& model, const std::filesystem::path& checkpoint,
                              const ShardOptions& options) {
  const auto prepare = [&](Inputs& inputs) {
    inputs.model = model;
    if (!options.runtime.group.reads_weights()) return;
    inputs.open(checkpoint);
    inputs.model = reconcile_with_checkpoint(model, *inputs.file);
  };
  return shard(prepare, options);
}

ShardResult shard_quant_model(const std::filesystem::path& checkpoint,
                              const ShardOptions& options) {
  const auto prepare = [&](Inputs& inputs) {
    if (!options.runtime.group.reads_weights()) return;
    inputs.open(checkpoint);
    const std::optional<Config> config = stored_config(*inputs.file);
    if (!config) {
      refuse("{} holds no model config; pass a Model with it, or write it with `quantize`",
             printable(inputs.file->origin()));
    }
    inputs.model = config->model;
  };
  return shard(prepare, options);
}

}  // namespace shardwright
