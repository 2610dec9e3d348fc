#include <algorithm>
#include <chrono>

#include <fmt/format.h>

#include "shardwright/cli/group_command.h"
#include "shardwright/cli/latency.h"
#include "shardwright/cli/progress_line.h"
#include "shardwright/core/limits.h"
#include "shardwright/formats/json.h"
#include "shardwright/formats/output_file.h"
#include "shardwright/formats/topology_json.h"
#include "shardwright/inference/calibration/fit.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/quant/cpu/instruction_sets.h"

namespace shardwright::cli {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr double kMostSeconds = 600;
constexpr double kShareForLookups = 0.7;  // Of the time, if messages are measured too.
constexpr size_t kFewestBatches = 3;
constexpr int64_t kMostBatchBytes = int64_t{64} << 20;

// As many as can be made in the time.
std::vector<Batch> make_batches(const Model& model, double seconds, int rank) {
  const auto deadline = Clock::now() + Seconds(seconds);
  std::vector<Batch> batches;
  int64_t bytes = 0;
  while (batches.size() < kFewestBatches || (Clock::now() < deadline && bytes < kMostBatchBytes)) {
    const Batch& batch =
        batches.emplace_back(make_random_batch(model, {batches.size() * kMaxWorldSize + rank}));
    bytes += batch.values.size_bytes() + batch.lengths->size_bytes() +
             std::ssize(batch.keys) * int64_t{sizeof(std::string)};
  }
  return batches;
}

// Each batch is looked up once, and the first third only fill the cache. Making an id takes about
// as long as looking it up twice.
Measurement time_lookups(const Probe& probe, double seconds) {
  const ShardedModel model = probe.load({.threads = 1});
  const std::vector<Batch> batches = make_batches(model.model(), seconds * 2 / 3, 0);
  const int64_t warmup_calls = std::ssize(batches) / 3;
  const Latency latency =
      time_forward(model, batches, {warmup_calls, std::ssize(batches) - warmup_calls}, Ranks{});
  return {probe, latency.p50_us / 1000};
}

// Every rank calls it. The result is rank 0's.
Measurement time_messages(const Probe& probe, double seconds, const Ranks& ranks) {
  std::vector<Batch> batches;
  ranks.together("calibrate", [&] {
    if (!ranks.has_batch(probe.topology.serving, true)) return;
    batches = make_batches(probe.model(), seconds / 10, ranks.rank());
  });
  const ShardedModel model = probe.load({.threads = 1, .group = ranks.group});
  Latency latency;
  ranks.look_up(model, [&] {
    if (!batches.empty()) latency = time_forward(model, batches, {.seconds = seconds * 0.9}, ranks);
  });
  return {probe, latency.p50_us / 1000};
}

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
    flags.add({"--device", "DEVICE", "Only cpu can be measured"}, [](const std::string& text) {
      if (parse_enum<DeviceType>(text) == DeviceType::kCpu) return;
      refuse(
          "only cpu can be calibrated, not {}. For GPUs, start from a profile in "
          "configs/topologies/, and compare the scores of `check` with the times of `bench`",
          in_quotes(text));
    });
    flags.section("PROCESSES");
    flags.add({"--world-size", "N", "How many exchange messages. Default: 2; 1 measures none"},
              [this](const std::string& text) {
                world_size_ = static_cast<int>(parse_whole_number(text, 1, kMaxWorldSize));
                ranks_.start_processes = world_size_ > 1;
              });
    flags.add_whole({"--local-world-size", "N", "Ranks per host. Default: as the launcher says"},
                    local_world_size_, 1, kMaxWorldSize);
    ranks_.declare_timeout(flags);
  }

  int count_ranks() const override {
    const int count = world_size_.value_or(2);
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
    write_topology_fields(topology, json.field("compute_device", DeviceType::kCpu));
    if (file) {
      file->write(json.end().finish());
      file->commit();
    } else {
      fmt::print("{}", json.end().finish());
    }
    if (json_) print_probes(topology.costs);
    if (!json_) fmt::print(stderr, "{}\n", about);
    return kExitSuccess;
  }

 private:
  void measure() {
    const int world_size = ranks_.world_size();
    const int on_host = local_world_size_.value_or(ranks_.ranks_on_host().value_or(world_size));
    const auto on_first_host = static_cast<int>(ranks_.gather({on_host})[0][0]);
    const std::vector<Probe> alone = lookup_probes();
    const std::vector<Probe> joint =
        world_size > 1 ? message_probes(world_size, on_first_host) : std::vector<Probe>();
    const double alone_seconds = seconds_ * (joint.empty() ? 1 : kShareForLookups);

    ProgressLine line("Calibrating");
    ProgressCounter progress(ranks_.rank() == 0 ? line.callback() : nullptr,
                             std::ssize(alone) + std::ssize(joint));
    ranks_.together("calibrate", [&](const GiveUpCheck& check) {
      if (ranks_.rank() != 0) return;
      for (const Probe& probe : alone) {
        check();
        lookups_.push_back(time_lookups(probe, alone_seconds / static_cast<double>(alone.size())));
        progress.add(1);
      }
    });
    for (const Probe& probe : joint) {
      const double seconds = (seconds_ - alone_seconds) / static_cast<double>(joint.size());
      messages_.push_back(time_messages(probe, seconds, ranks_));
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
      messages =
          fmt::format("between {} processes on {}, {}", group.world_size,
                      counted(group.host_of(group.world_size - 1) + 1, "host"), fitted(messages_));
    }
    return fmt::format(
        "Measured by `shardwright calibrate`. Lookups: on one thread with {}, {}. Messages: {}.",
        active_instruction_set(), fitted(lookups_), messages);
  }

  void print_probes(const CostConstants& costs) const {
    JsonWriter json;
    json.begin_object().field("version", kFormatVersion);
    write_probes(lookups_, costs, json.key("lookups"));
    write_probes(messages_, costs, json.key("messages"));
    fmt::print("{}", json.end().finish());
  }

  std::optional<std::string> output_;
  bool json_ = false;
  double seconds_ = 25;
  std::optional<int> world_size_;
  std::optional<int> local_world_size_;

  std::vector<Measurement> lookups_;
  std::vector<Measurement> messages_;
};

}  // namespace

std::unique_ptr<Command> make_calibrate_command() { return std::make_unique<CalibrateCommand>(); }

}  // namespace shardwright::cli
