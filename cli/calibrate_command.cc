#include <algorithm>

#include <fmt/format.h>

#include "shardwright/cli/console.h"
#include "shardwright/cli/group_command.h"
#include "shardwright/cli/probe_timing.h"
#include "shardwright/cli/progress_line.h"
#include "shardwright/cli/shared_flags.h"
#include "shardwright/core/limits.h"
#include "shardwright/formats/json.h"
#include "shardwright/formats/output_file.h"
#include "shardwright/formats/topology_json.h"
#include "shardwright/inference/calibration/fit.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/quant/cpu/instruction_sets.h"
#include "shardwright/quant/cuda/gpu.h"
#include "shardwright/sharding/store/gpu_ranks.h"

namespace shardwright::cli {
namespace {

constexpr double kMostSeconds = 600;
constexpr double kShareForLookups = 0.7;  // Of the time, if messages are measured too.

void write_probes(std::span<const Measurement> measurements, const CostConstants& costs,
                  JsonWriter& json) {
  json.begin_array();
  for (const auto& [probe, ms] : measurements) {
    json.begin_object(JsonLayout::kOneLine).field("tables", probe.tables).field("rows", probe.rows);
    json.field("dim", probe.dim).field("data_type", probe.type);
    json.field("pooling_factor", probe.pooling_factor).field("batch_size", probe.batch_size);
    json.field("row_wise", probe.row_wise).field("serving", probe.topology.serving);
    json.field("measured_ms", ms).field("predicted_ms", probe.predicted_ms(costs)).end();
  }
  json.end();
}

class CalibrateCommand final : public GroupCommand {
 public:
  CalibrateCommand() { ranks_.start_processes = true; }

  void declare(FlagSet& flags) override {
    flags.add_text({"-o,--output", "FILE", "Where the topology goes. Default: standard output"},
                   output_);
    flags.add_switch("--json", json_, "With -o: every probe's measured and fitted time, as JSON");
    flags.add({"--seconds", "S", "About how long to measure, loading aside. Default: 25"},
              [this](const std::string& text) {
                seconds_ = parse_number(text);
                if (seconds_ > 0 && seconds_ <= kMostSeconds) return;
                refuse("{} is not above 0 and at most {}", seconds_, kMostSeconds);
              });
    flags.add({"--device", "DEVICE", "cpu or cuda. Default: cpu"}, [this](const std::string& text) {
      const std::optional<DeviceType> device = parse_enum<DeviceType>(text);
      if (!device) refuse("{} is not one of {}", in_quotes(text), allowed_words<DeviceType>());
      device_ = *device;
      choose_processes();
    });
    declare_gpus(flags, gpus_);
    flags.add_whole({"--max-batch-size", "N", "Shrink the probes, to try the command out"},
                    max_batch_size_, int64_t{1});
    flags.add_whole({"--max-rows", "N", "Shrink their tables, to fit this machine"}, max_rows_,
                    int64_t{1});
    flags.section("PROCESSES");
    flags.add({"--world-size", "N", "How many exchange messages. Default: 2, or 1 with one GPU"},
              [this](const std::string& text) {
                world_size_ = static_cast<int>(parse_whole_number(text, 1, kMaxWorldSize));
                choose_processes();
              });
    flags.add_whole({"--local-world-size", "N", "Ranks per host. Default: as the launcher says"},
                    local_world_size_, 1, kMaxWorldSize);
    ranks_.declare_timeout(flags);
  }

  int count_ranks() const override {
    const int count = world_size_to_start();
    if (local_world_size_.value_or(count) < count) {
      refuse("--local-world-size is {}, but all {} ranks would be on this host; use torchrun",
             *local_world_size_, count);
    }
    return count;
  }

  int run() override {
    std::optional<OutputFile> file;
    ranks_.together("calibrate", [&] {
      if (json_ && !output_) refuse("--json needs -o, since the topology takes standard output");
      topology_for_group({.world_size = world_size_.value_or(0)}, ranks_.group);
      if (output_ && ranks_.rank() == 0) file.emplace(*output_);
    });
    measure();
    if (ranks_.rank() != 0) return kExitSuccess;

    Topology topology{.costs = fit_lookup_costs(lookups_, kRandomZipfExponent)};
    if (!messages_.empty()) topology.costs = fit_message_costs(messages_, topology.costs);
    const std::string about = describe(topology.costs);
    JsonWriter json;
    json.begin_object().field("version", kFormatVersion).field("about", about);
    write_topology_fields(topology, json.field("compute_device", device_));
    const std::string text = json.end().finish();
    if (file) file->write(text);
    if (json_) print_probes(topology.costs);
    file ? file->commit() : print_result(text);
    if (!json_) note("{}\n", about);
    return kExitSuccess;
  }

 private:
  bool on_cpu() const { return device_ == DeviceType::kCpu; }
  int world_size_to_start() const {
    return world_size_.value_or(on_cpu() || cuda::gpu_count() > 1 ? 2 : 1);
  }
  void choose_processes() { ranks_.start_processes = world_size_to_start() > 1; }
  int first_gpu() const { return named_gpu(gpus_, 0, ranks_.world_size()).value_or(0); }

  std::vector<Probe> shrunk(std::vector<Probe> probes) const {
    for (Probe& probe : probes) {
      probe.rows = std::min(probe.rows, max_rows_.value_or(kUnlimited));
      probe.batch_size = std::min(probe.batch_size, max_batch_size_.value_or(kUnlimited));
    }
    return probes;
  }

  void measure() {
    const int world_size = ranks_.world_size();
    const int on_host = local_world_size_.value_or(ranks_.ranks_on_host().value_or(world_size));
    const auto on_first_host = static_cast<int>(ranks_.gather({on_host})[0][0]);
    const std::vector<Probe> alone = shrunk(on_cpu() ? lookup_probes() : gpu_lookup_probes());
    const std::vector<Probe> joint =
        world_size > 1 ? shrunk(message_probes(world_size, on_first_host, device_))
                       : std::vector<Probe>();
    const double alone_seconds = seconds_ * (joint.empty() ? 1 : kShareForLookups);

    ProgressLine line("Calibrating");
    ProgressCounter progress(ranks_.rank() == 0 ? line.callback() : nullptr,
                             std::ssize(alone) + std::ssize(joint));
    ranks_.together("calibrate", [&](const GiveUpCheck& check) {
      if (ranks_.rank() != 0) return;
      for (const Probe& probe : alone) {
        check();
        const double seconds = alone_seconds / static_cast<double>(alone.size());
        lookups_.push_back(on_cpu() ? time_lookups(probe, seconds)
                                    : time_gpu_lookups(probe, seconds, first_gpu()));
        progress.add(1);
      }
    });
    for (const Probe& probe : joint) {
      const double seconds = (seconds_ - alone_seconds) / static_cast<double>(joint.size());
      messages_.push_back(time_messages(probe, seconds, ranks_, gpus_));
      progress.add(1);
    }
  }

  std::string describe(const CostConstants& costs) const {
    const auto fitted = [&](const std::vector<Measurement>& measurements) {
      return fmt::format("{} probes, fitted with a median error of {:.0f}%", measurements.size(),
                         100 * median_error(measurements, costs));
    };
    std::string messages = "not measured";
    if (!messages_.empty()) {
      const Topology& group = messages_.front().probe.topology;
      messages = fmt::format("between {} processes on {}, {}", group.world_size,
                             counted(group.host_count(), "host"), fitted(messages_));
    }
    const std::string where = on_cpu() ? fmt::format("one thread with {}", active_instruction_set())
                                       : "one " + cuda::open_gpu(first_gpu()).name();
    return fmt::format("Measured by `shardwright calibrate`{}. Lookups: on {}, {}. Messages: {}.",
                       max_rows_ || max_batch_size_ ? ", with shrunken probes" : "", where,
                       fitted(lookups_), messages);
  }

  void print_probes(const CostConstants& costs) const {
    JsonWriter json;
    json.begin_object().field("version", kFormatVersion);
    write_probes(lookups_, costs, json.key("lookups"));
    write_probes(messages_, costs, json.key("messages"));
    print_result(json.end().finish(), output_);
  }

  std::optional<std::string> output_;
  bool json_ = false;
  double seconds_ = 25;
  DeviceType device_ = DeviceType::kCpu;
  GpuOptions gpus_;
  std::optional<int64_t> max_batch_size_;
  std::optional<int64_t> max_rows_;
  std::optional<int> world_size_;
  std::optional<int> local_world_size_;

  std::vector<Measurement> lookups_;
  std::vector<Measurement> messages_;
};

}  // namespace

std::unique_ptr<Command> make_calibrate_command() { return std::make_unique<CalibrateCommand>(); }

}  // namespace shardwright::cli
