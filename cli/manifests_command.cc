#include <fmt/ranges.h>

#include "shardwright/cli/command.h"
#include "shardwright/cli/console.h"
#include "shardwright/cli/manifests.h"
#include "shardwright/cli/serve_flags.h"
#include "shardwright/cli/shared_flags.h"
#include "shardwright/core/limits.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/formats/output_file.h"
#include "shardwright/formats/package_json.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/formats/sizes.h"
#include "shardwright/inference/rollout_plan.h"
#include "shardwright/server/model/version_files.h"

namespace shardwright::cli {
namespace {

namespace fs = std::filesystem;

class ManifestsCommand final : public Command {
 public:
  void declare(FlagSet& flags) override {
    flags.add_text({"--image", "IMAGE", "A container image with `shardwright` on its PATH", true},
                   fleet_.image);
    flags.add_text(
        {"--plan", "FILE", "Default: the newest version's plan.json, or plan automatically"},
        plan_path_);
    flags.add_text({"-o,--output", "FILE", "Default: standard output"}, output_path_);
    flags.add_text({"--name", "NAME", "Of the model and its Service. Default: PATH's last part"},
                   fleet_.name);
    flags.add_text({"--volume-claim", "NAME", "The volume with the model. Default: models"},
                   fleet_.volume_claim);
    flags.add_text(
        {"--volume-path", "PATH", "The model's place in that volume. Default: PATH's last part"},
        fleet_.path);
    flags.add_whole({"--replicas", "N", "Of each rank. Default: as `capacity` found, or 2"},
                    replicas_, 1, kMaxReplicas);
    flags.add_whole({"--front-ends", "N", "Default: as `capacity` found, or 2"}, front_ends_, 1,
                    kMaxReplicas);
    flags.add_whole({"--cores", "N", "For each pod. Default: as `capacity` found, or 2"}, cores_, 1,
                    kMaxCores);
    flags.add({"--buffer-memory", "SIZE", "As for `serve`"},
              [this](const std::string& text) { fleet_.buffer_bytes = parse_size(text); });
    flags.add_text({"--token-secret", "NAME", "A Secret with the key `token`. Default: NAME-token"},
                   fleet_.token_secret);
    flags.add_text({"--tls-secret", "NAME", "A Secret with tls.crt, tls.key and ca.crt"},
                   fleet_.tls_secret);
    flags.add_switch("--insecure", is_insecure_, "No token by default");
    shared_.declare(flags, {"PATH", "PATH", "What `serve` takes, or the model's config", true});
  }

  int run() override {
    const fs::path path =
        fs::absolute(shared_.package_path.value_or(shared_.config_path)).lexically_normal();
    if (fleet_.name.empty()) fleet_.name = default_model_name(path);
    if (fleet_.path.empty())
      fleet_.path = path.extension() == ".json"
                        ? path.stem()
                        : (path.has_filename() ? path : path.parent_path()).filename();
    if (!fleet_.token_secret && !fleet_.tls_secret && !is_insecure_)
      fleet_.token_secret = fleet_.name + "-token";

    const server::VersionFiles newest = server::list_versions(path).front();
    shared_.config_path = newest.tables;
    shared_.package_path = newest.package;
    if (newest.plan) {
      if (plan_path_)
        note("warning: {} overrides --plan, here and in the fleet.\n",
             printable(newest.plan->native()));
      plan_path_ = *newest.plan;
    }
    if (output_path_) shared_.protect_inputs(*output_path_, {plan_path_});
    std::optional<ShardingPlan> supplied;
    if (plan_path_) supplied = read_plan(*plan_path_);
    const Config config = shared_.read_config(as_needs(supplied.value_or(ShardingPlan{})));
    if (newest.package)
      fleet_.dense_bytes = static_cast<int64_t>(fs::file_size(*newest.package / kPackageDenseFile));
    place(config, supplied);

    const std::string yaml = format_manifests(fleet_);
    output_path_ ? write_text_file(*output_path_, yaml) : print_result(yaml);
    return kExitSuccess;
  }

 private:
  // A plan's memory is what one version of it needs, and no cap on what a pod may request.
  static ShardingPlan as_needs(const ShardingPlan& plan) {
    ShardingPlan needs{.topology = plan.topology, .batch_size = plan.batch_size};
    if (!needs.topology) return needs;
    needs.topology->memory_bytes.clear();
    needs.topology->host_memory_bytes.reset();
    return needs;
  }

  void count_pods(const ShardingPlan& plan) {
    if (const std::optional<FleetSize>& size = plan.fleet) {
      fleet_.replicas = size->replicas;
      if (size->front_ends > 0 || plan.world_size == 1) fleet_.front_ends = size->front_ends;
      fleet_.cpus = size->cores;
      if (size->front_ends > 0 && !cores_) fleet_.front_end_share = size->front_end_share;
      fleet_.model_flags.push_back(fmt::format("--threads={}", size->threads));
    }
    fleet_.replicas = replicas_.value_or(fleet_.replicas);
    fleet_.front_ends = front_ends_.value_or(fleet_.front_ends);
    fleet_.cpus = cores_.value_or(fleet_.cpus);
  }

  void place(const Config& config, const std::optional<ShardingPlan>& supplied) {
    const ShardingPlan plan =
        choose_rollout_plan(config.model, {config.topology, supplied, shared_.planner});
    const Topology topology = topology_for_plan(config.topology, plan);
    fleet_.plan = format_plan(plan, topology);
    fleet_.has_gpus = topology.compute_device == DeviceType::kCuda;
    fleet_.model_flags = {fmt::format("--device={}", topology.compute_device),
                          fmt::format("--output-dtype={}", topology.output_dtype),
                          fmt::format("--bad-ids={}", shared_.runtime.bad_ids)};
    count_pods(plan);
    if (shared_.runtime.files.mmap) fleet_.model_flags.emplace_back("--mmap");
    if (const DiskReader reader = shared_.runtime.files.disk_reader;
        reader != FileOptions().disk_reader)
      fleet_.model_flags.push_back(fmt::format("--disk-reader={}", reader));
    if (!topology.memory_bytes.empty())
      fleet_.model_flags.push_back(
          fmt::format("--memory={}B", fmt::join(topology.memory_bytes, "B,")));

    const std::vector<Footprint> footprints =
        rank_footprints(config.model, topology, place_plan(config.model, topology, plan));
    for (int rank = 0; rank < topology.world_size; ++rank) {
      if (footprints[rank].table_bytes == 0) continue;
      const bool has_room = rollout_bytes(footprints[rank]) <= topology.capacity_bytes(rank);
      if (!has_room)
        note(
            "warning: rank {} has no room for two versions, so a roll-out needs a rolling "
            "restart.\n",
            rank);
      const int64_t bytes =
          has_room ? rollout_bytes(footprints[rank]) : footprints[rank].total_bytes();
      fleet_.ranks.push_back(
          {rank,
           saturating_add(bytes, saturating_mul(footprints[rank].host_bytes, has_room ? 2 : 1))});
    }
  }

  SharedFlags shared_;
  Fleet fleet_{.volume_claim = "models", .buffer_bytes = server::Limits().buffer_bytes};
  std::optional<std::string> plan_path_;
  std::optional<std::string> output_path_;
  std::optional<int> replicas_;
  std::optional<int> front_ends_;
  std::optional<int> cores_;
  bool is_insecure_ = false;
};

}  // namespace

std::unique_ptr<Command> make_manifests_command() { return std::make_unique<ManifestsCommand>(); }

}  // namespace shardwright::cli
