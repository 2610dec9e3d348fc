#include "shardwright/cli/workload.h"

#include <algorithm>
#include <map>
#include <numeric>

#include <fmt/ranges.h>

#include "shardwright/cli/console.h"
#include "shardwright/cli/plan_review.h"
#include "shardwright/cli/progress_line.h"
#include "shardwright/comm/communicator.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/core/ties.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/inference/checkpoint.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/sharding/store/resizing.h"

namespace shardwright::cli {
namespace {

// Caps every table's rows. A supplied plan must be valid for the whole model; its row cuts then
// shrink in proportion.
void shrink(Workload& workload, int64_t max_rows) {
  const Model whole = workload.model;
  for (ModuleConfig& module : workload.model.modules) {
    for (TableConfig& table : module.tables) {
      table.num_embeddings = std::min(table.num_embeddings, max_rows);
      if (table.num_embeddings_post_pruning) {
        table.num_embeddings_post_pruning = std::min(table.rows(), max_rows);
      }
    }
  }
  for (std::optional<ShardingPlan>* plan :
       {&workload.options.sharding_plan, &workload.options.planner.pinned}) {
    if (!*plan) continue;
    const Topology topology = topology_for_plan(workload.options.topology, **plan);
    const Placement placement = scale_rows(
        place_plan(whole, topology, **plan, PlanScope::kSomeTables), whole, workload.model);
    *plan = to_plan(workload.model, topology, placement);
    std::erase_if((*plan)->tables, [](const TableSharding& table) { return table.shards.empty(); });
  }
}

void warn_of_ties(const ShardResult& sharded) {
  const Model& model = sharded.model.model();
  if (std::ranges::none_of(list_tables(model),
                           [](TableRef t) { return t.config->tied_to.has_value(); }))
    return;
  print_warnings(
      warn_of_ties_apart(model, place_plan(model, sharded.model.topology(), sharded.plan)));
}

int64_t table_bytes(const ShardedModel& model) {
  const std::vector<int64_t> bytes = model.rank_bytes();
  return std::accumulate(bytes.begin(), bytes.end(), int64_t{0});
}

std::map<ShardingType, int64_t> count_types(const ShardingPlan& plan) {
  std::map<ShardingType, int64_t> counts;
  for (const TableSharding& table : plan.tables) ++counts[table.sharding_type];
  return counts;
}

}  // namespace

void WorkloadFlags::declare_weights(FlagSet& flags) {
  flags.add_text({"--weights", "FILE", "A safetensors checkpoint, unless CONFIG is one"},
                 weights_path);
  flags.add_switch("--ids-are-rows", ids_are_rows, "You map raw ids yourself; ignore any id map");
}

void WorkloadFlags::declare_plan(FlagSet& flags) {
  flags.add_text({"--plan", "FILE", "A plan, ours or TorchRec's. Default: plan automatically"},
                 plan_path);
}

void WorkloadFlags::declare_max_rows(FlagSet& flags) {
  allows_random_weights = true;
  flags.add_whole({"--max-rows", "N", "Shrink tables with random weights to fit this machine"},
                  max_rows, int64_t{1});
}

Workload Workload::without_weights(Config config, const SharedFlags& shared,
                                   const WorkloadFlags& flags) {
  Workload workload{std::move(config.model), {config.topology, {}, shared.planner, shared.runtime}};
  for (ModuleConfig& module : workload.model.modules) {
    for (TableConfig& table : module.tables) {
      if (flags.ids_are_rows) table.id_map.reset();
    }
  }
  if (flags.plan_path) workload.options.sharding_plan = read_plan(*flags.plan_path);
  return workload;
}

Workload Workload::open(const SharedFlags& shared, const WorkloadFlags& flags) {
  Workload workload = without_weights(shared.read_config(), shared, flags);
  if (flags.weights_path && shared.package_path)
    refuse("a package has its own weights; leave --weights out");
  if (flags.weights_path || is_safetensors(shared.config_path)) {
    if (flags.max_rows) refuse("--max-rows shrinks random weights; it cannot go with a checkpoint");
    const auto file =
        std::make_shared<const SafetensorsFile>(flags.weights_path.value_or(shared.config_path));
    workload.model = reconcile_with_checkpoint(std::move(workload.model), *file);
    for (const std::string& warning :
         flags.ids_are_rows ? std::vector<std::string>() : adopt_id_maps(workload.model, *file)) {
      if (!flags.quiet) note("warning: {}. State it, or pass --ids-are-rows.\n", warning);
    }
    workload.weights = file;
    workload.file = file.get();
    return workload;
  }
  if (!flags.allows_random_weights) {
    refuse("--weights is needed, since {} is a config and not a checkpoint",
           printable(shared.config_path));
  }
  if (flags.max_rows) shrink(workload, *flags.max_rows);
  if (!flags.quiet) {
    note("No --weights: using random weights (seed {}){}.\n", shared.seed,
         flags.max_rows ? fmt::format(", at most {} rows a table", *flags.max_rows) : "");
  }
  workload.weights = std::make_shared<RandomWeights>(workload.model, shared.seed);
  return workload;
}

ShardResult Workload::shard() const {
  ProgressLine progress("Loading shards");
  ShardOptions with_progress = options;
  const std::shared_ptr<Communicator>& group = options.runtime.group.communicator;
  if (!group || group->rank() == 0) with_progress.runtime.load_progress = progress.callback();
  try {
    ShardResult sharded =
        shard_quant_model(model, weights ? *weights : no_weights(), with_progress);
    if (!group || group->rank() == 0) warn_of_ties(sharded);
    return sharded;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnavailable) throw;
    const bool on_gpu = options.topology.compute_device != DeviceType::kCpu;
    if (!on_gpu && (file != nullptr || group)) throw;
    fail(error.kind(), "{}. Try {}", error.what(), on_gpu ? "--device cpu" : "--max-rows");
  }
}

TableStats total_of(const ServingStats& stats) {
  TableStats total;
  for (const TableStats& table : stats.tables) {
    for (const auto field : {&TableStats::cache_hits, &TableStats::cache_misses,
                             &TableStats::spilled_bytes, &TableStats::mapped_bytes}) {
      total.*field += table.*field;
    }
  }
  return total;
}

std::string describe_sharding(const ShardResult& sharded) {
  std::vector<std::string> types;
  for (const auto& [type, count] : count_types(sharded.plan)) {
    types.push_back(fmt::format("{} {}", count, type));
  }
  const auto spilled = std::ranges::count_if(
      sharded.plan.tables, [](const TableSharding& table) { return !table.storage.empty(); });
  if (spilled > 0)
    types.back() += fmt::format("; {} spilled to {}", spilled,
                                spill_of(sharded.model.topology().compute_device));
  if (const int64_t mapped = total_of(sharded.model.stats()).mapped_bytes; mapped > 0)
    types.back() += fmt::format("; {} mapped", format_bytes(mapped));
  return fmt::format("{} ({}) on {}: {}", counted(std::ssize(sharded.plan.tables), "table"),
                     format_bytes(table_bytes(sharded.model)),
                     counted(sharded.plan.world_size, "rank"), fmt::join(types, ", "));
}

void write_sharding(const ShardResult& sharded, JsonWriter& json) {
  json.field("world_size", sharded.plan.world_size);
  json.key("sharding_types").begin_object(JsonLayout::kOneLine);
  for (const auto& [type, count] : count_types(sharded.plan)) json.field(name_of(type), count);
  json.end();
  json.field("table_bytes", table_bytes(sharded.model));
  json.field("rank_bytes", sharded.model.rank_bytes());
  const TableStats total = total_of(sharded.model.stats());
  if (total.spilled_bytes > 0) json.field("spilled_bytes", total.spilled_bytes);
  if (total.mapped_bytes > 0) json.field("mapped_bytes", total.mapped_bytes);
}

}  // namespace shardwright::cli
