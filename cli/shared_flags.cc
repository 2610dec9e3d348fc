#include "shardwright/cli/shared_flags.h"

#include <regex>
#include <sstream>

#include "shardwright/cli/console.h"
#include "shardwright/core/limits.h"
#include "shardwright/formats/output_file.h"
#include "shardwright/formats/package_json.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/formats/sizes.h"
#include "shardwright/formats/topology_json.h"
#include "shardwright/planner/planner.h"

namespace shardwright::cli {
namespace {

std::vector<int64_t> parse_sizes(const std::string& text) {
  std::vector<int64_t> sizes;
  std::istringstream list(text + ",");
  for (std::string size; std::getline(list, size, ',');) sizes.push_back(parse_size(size));
  return sizes;
}

// Whether a comma of the list could also lie within a number: 1,024MiB, 1,5GiB or 16,384.
bool has_doubtful_comma(const std::string& text) {
  static const std::regex kPattern(R"((^|,)\s*(\d{1,3},\d|[\d.]+,[\d.]+\s*[A-Za-z]))");
  return std::regex_search(text, kPattern);
}

std::vector<int> parse_indices(const std::string& text) {
  std::vector<int> indices;
  std::istringstream list(text + ",");
  for (std::string index; std::getline(list, index, ',');) {
    indices.push_back(static_cast<int>(parse_whole_number(index, 0, kMaxWorldSize)));
  }
  return indices;
}

}  // namespace

ScalarType parse_float_type(const std::string& text) {
  for (const auto& [name, type] :
       {std::pair{"float32", ScalarType::kFloat32}, std::pair{"float16", ScalarType::kFloat16},
        std::pair{"bfloat16", ScalarType::kBFloat16}}) {
    if (equal_ignoring_case(text, name) || equal_ignoring_case(text, name_of(type))) return type;
  }
  refuse("{} is not one of fp32, fp16, bf16", in_quotes(text));
}

void SharedFlags::declare(FlagSet& flags, const Flag& config) {
  flags.add(config, [this](const std::string& path) {
    if (is_package(path)) package_path = path;
    config_path = package_path ? (std::filesystem::path(path) / kPackageTablesFile).native() : path;
  });
  flags.add_switch("--json", json, "Report as JSON on standard output");

  flags.section("TOPOLOGY (overrides the config's)");
  flags.add_text({"--topology", "FILE", "A topology file; the flags below override it too"},
                 topology_path);
  flags.add_whole({"--world-size", "N", "Number of ranks"}, world_size, 1, kMaxWorldSize);
  flags.add_whole({"--local-world-size", "N", "Ranks per host"}, local_world_size, 1,
                  kMaxWorldSize);
  flags.add({"--memory", "SIZE", "Per rank: 16GiB, or one for each: 16GiB,8GiB"},
            [this](const std::string& text) {
              memory_bytes = parse_sizes(text);
              doubtful_memory = has_doubtful_comma(text) ? text : "";
            });
  flags.add_enum<Spill>(
      {"--spill", "WHERE", "For rows that do not fit --memory: disk, or host for GPUs"}, spill);
  flags.add({"--host-memory", "SIZE", "Per host, for --spill host"},
            [this](const std::string& text) { host_memory_bytes = parse_size(text); });
  flags.add_enum<DeviceType>({"--device", "DEVICE", "cpu or cuda"}, device);
  flags.add_enum<Serving>({"--serving", "WAY", "What to plan for: " + allowed_words<Serving>()},
                          serving);
  flags.add({"--output-dtype", "TYPE", "fp32, fp16 or bf16"},
            [this](const std::string& text) { output_dtype = parse_float_type(text); });
  flags.add_whole({"--batch-size", "N", "Samples per batch"}, batch_size, int64_t{1},
                  kMaxBatchSize);

  flags.section("PLANNING");
  flags.add_enum<CostModelKind>({"--cost-model", "NAME", "inference (default), torchrec or fleet"},
                                planner.cost_model);
  flags.add({"--effort", "X", "Search X times as long as by default"},
            [this](const std::string& text) {
              planner.effort = parse_number(text);
              check_planner_options(planner);
            });
  flags.add(
      {"--tolerance", "X", "The share of the score to give up for a smaller plan: 0.02 or 2%"},
      [this](const std::string& text) {
        planner.tolerance = text.ends_with('%')
                                ? parse_number(text.substr(0, text.size() - 1)) / 100
                                : parse_number(text);
        check_planner_options(planner);
      });
  flags.add_switch("--torchrec-compatible", planner.torchrec_compatible,
                   "Only plans that TorchRec can execute");
  flags.add({"--pin", "PLAN", "Keep the tables that this plan names, and plan the rest"},
            [this](const std::string& path) {
              pin_path = path;
              planner.pinned = read_plan(path);
            });

  flags.section("RUNNING");
  flags.add_whole({"--threads", "N", "Default: one per CPU"}, runtime.threads, 0);
  declare_gpus(flags, runtime.gpu);
  flags.add_switch("--mmap", runtime.files.mmap,
                   "Serve a quantized checkpoint from the page cache");
  flags.add_enum<DiskReader>(
      {"--disk-reader", "NAME", "For --spill disk: io_uring (default) or pread"},
      runtime.files.disk_reader);
  flags.add_enum<BadIds>({"--bad-ids", "POLICY", "error (default), or skip and count them"},
                         runtime.bad_ids);
  flags.add_whole({"--seed", "N", "For random weights and batches"}, seed, int64_t{0});
}

void declare_gpus(FlagSet& flags, GpuOptions& gpus) {
  flags.add(
      {"--gpus", "LIST", "The GPU of each rank, such as 2,3, or one for all. Default: 0,1,..."},
      [&gpus](const std::string& text) { gpus.indices = parse_indices(text); });
}

void SharedFlags::check_memory_list() const {
  if (doubtful_memory.empty()) return;
  const std::string doubt = fmt::format(
      "--memory: {} could be one size, or one for each of {} ranks, the first with {}. Write one "
      "size without commas, such as 1024MiB or 1.5GiB, or give each size of a list its unit",
      in_quotes(doubtful_memory), memory_bytes->size(), format_bytes(memory_bytes->front()));
  // A front end may well have no memory for tables.
  if (world_size != std::ssize(*memory_bytes) && !doubtful_memory.starts_with("0,"))
    refuse("{}", doubt);
  note("warning: {}. It is read as a list.\n", doubt);
}

Config SharedFlags::read_config(const ShardingPlan& defaults) const {
  check_memory_list();
  if (package_path) read_package_manifest(*package_path);  // It names a part that is missing.
  Config config = shardwright::read_config(config_path, defaults);
  Topology& topology = config.topology;
  if (topology_path) topology = read_topology(*topology_path, std::move(topology));
  topology.world_size = world_size.value_or(topology.world_size);
  topology.local_world_size = local_world_size.value_or(topology.local_world_size);
  topology.memory_bytes = memory_bytes.value_or(topology.memory_bytes);
  topology.spill = spill.value_or(topology.spill);
  if (host_memory_bytes) topology.host_memory_bytes = host_memory_bytes;
  topology.compute_device = device.value_or(topology.compute_device);
  topology.serving = serving.value_or(topology.serving);
  topology.output_dtype = output_dtype.value_or(topology.output_dtype);
  config.model.batch_size = batch_size.value_or(config.model.batch_size);
  drop_other_device(defaults, topology);
  return config;
}

Topology SharedFlags::planning_topology(const Config& config) const {
  return topology_for_options(config.topology, planner);
}

void SharedFlags::protect_inputs(const std::string& output,
                                 std::vector<std::optional<std::string>> inputs,
                                 bool reads_config) const {
  inputs.insert(inputs.end(), {config_path, topology_path, pin_path});
  for (const char* file : {kPackageManifestFile, kPackageDenseFile, kPackageExampleFile}) {
    if (package_path) inputs.emplace_back(std::filesystem::path(*package_path) / file);
  }
  if (reads_config && is_safetensors(config_path)) {
    for (const auto& path : SafetensorsFile(config_path).paths()) inputs.emplace_back(path);
  }
  for (const std::optional<std::string>& input : inputs) {
    if (input) require_different_files(output, *input);
  }
}

}  // namespace shardwright::cli
