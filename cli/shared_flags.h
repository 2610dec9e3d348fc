// The CONFIG argument and the flags that every command takes, so that one set serves them all.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardwright/cli/flag_set.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/planner/planner_options.h"
#include "shardwright/sharding/sharded_model.h"

namespace shardwright::cli {

// "fp32", "fp16" or "bf16", or PyTorch's names for them.
ScalarType parse_float_type(const std::string& text);

// --gpus alone.
void declare_gpus(FlagSet& flags, GpuOptions& gpus);

struct SharedFlags {
  std::string config_path;
  std::optional<std::string> package_path;  // If CONFIG is one. `config_path` is then its tables.

  std::optional<std::string> topology_path;
  std::optional<int> world_size;
  std::optional<int> local_world_size;
  std::optional<std::vector<int64_t>> memory_bytes;
  std::string doubtful_memory;  // --memory as typed, if a comma in it could lie within a number.
  std::optional<Spill> spill;
  std::optional<int64_t> host_memory_bytes;
  std::optional<DeviceType> device;
  std::optional<Serving> serving;
  std::optional<ScalarType> output_dtype;
  std::optional<int64_t> batch_size;

  std::optional<std::string> pin_path;
  PlannerOptions planner;
  RuntimeOptions runtime;
  int64_t seed = 0;
  bool json = false;

  // Call it last, so that a command's own flags come first in its help.
  void declare(FlagSet& flags,
               const Flag& config = {
                   "CONFIG", "FILE",
                   "A model config, a checkpoint that `quantize` wrote, or a package", true});

  // CONFIG, overridden by the --topology file and then by the flags. The topology is not completed.
  // What none of them states is as `defaults` records it.
  Config read_config(const ShardingPlan& defaults = {}) const;

  // The config's topology, completed. A world size that it does not state is the previous plan's,
  // or else the pinned plan's.
  Topology planning_topology(const Config& config) const;

  // Refuses an output that is one of `inputs`, CONFIG, the topology file or the pinned plan. If
  // this process reads CONFIG, that includes the files of an index.
  void protect_inputs(const std::string& output,
                      std::vector<std::optional<std::string>> inputs = {},
                      bool reads_config = true) const;

 private:
  void check_memory_list() const;
};

}  // namespace shardwright::cli
