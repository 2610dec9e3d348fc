#include "shardwright/cli/serving_command.h"

#include <filesystem>

#include "shardwright/comm/round.h"
#include "shardwright/formats/plan_json.h"

namespace shardwright::cli {

void ServingCommand::declare_common(FlagSet& flags) {
  shared_.declare(flags);
  ranks_.declare(flags);
}

int ServingCommand::count_ranks() const {
  for (const auto& path : {std::optional(shared_.config_path), inputs_.plan_path,
                           shared_.topology_path, shared_.pin_path}) {
    std::error_code missing;
    if (!path || !std::filesystem::is_other(*path, missing)) continue;
    refuse("every process reads {}, so it must be a regular file", printable(*path));
  }
  const Config config = shared_.read_config();
  if (!inputs_.plan_path) return shared_.planning_topology(config).world_size;
  return topology_for_plan(config.topology, read_plan(*inputs_.plan_path)).world_size;
}

Workload ServingCommand::open_workload() const {
  const GroupOptions& group = ranks_.group;
  if (!ranks_.in_group()) {
    if (group.source_rank || group.wire_dtype) {
      refuse("{} needs --processes, or a launcher such as torchrun",
             group.source_rank ? "--source-rank" : "--wire-dtype");
    }
    return Workload::open(shared_, inputs_);
  }

  WorkloadFlags inputs = inputs_;
  inputs.quiet = ranks_.rank() != 0;
  Workload workload;
  std::string config;
  ranks_.together("load", [&] {
    check_group_options(group);
    if (!group.reads_weights()) return;
    workload = Workload::open(shared_, inputs);
    if (group.source_rank && workload.file != nullptr) {
      config = format_config(workload.model, workload.options.topology);
    }
  });
  config = Round(*group.communicator, "load").gather_text(config)[group.source_rank.value_or(0)];
  ranks_.together("load", [&] {
    if (!group.reads_weights()) {
      workload = config.empty() ? Workload::open(shared_, inputs)
                                : Workload::without_weights(
                                      parse_config(parse_json(config, "the source rank's config")),
                                      shared_, inputs);
    }
    workload.options.topology = topology_for_group(workload.options.topology, group);
  });
  workload.options.runtime.group = group;
  if (shared_.runtime.threads == 0) workload.options.runtime.threads = ranks_.default_threads();
  return workload;
}

}  // namespace shardwright::cli
