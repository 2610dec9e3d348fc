#include <algorithm>
#include <cmath>
#include <fstream>

#include <fmt/format.h>

#include "shardwright/cli/console.h"
#include "shardwright/cli/latency.h"
#include "shardwright/cli/package_commands.h"
#include "shardwright/cli/serving_command.h"
#include "shardwright/core/footprint.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/core/random.h"
#include "shardwright/formats/batch_file.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/quant/cpu/instruction_sets.h"

namespace shardwright::cli {
namespace {

// Random batches are made until they fill this much, so that a row is not in cache merely because
// its batch has come round again.
constexpr int64_t kRandomBatchBytes = int64_t{48} << 20;

int64_t size_of(const Batch& batch) {
  int64_t bytes = batch.values.size_bytes();
  for (const auto& view : {batch.lengths, batch.offsets, batch.weights, batch.inverse_indices}) {
    if (view) bytes += view->size_bytes();
  }
  for (const std::string& key : batch.keys) bytes += std::ssize(key) + int64_t{sizeof(std::string)};
  return bytes;
}

int64_t size_of(const Outputs& outputs) {
  int64_t bytes = 0;
  for (const OutputTensor& matrix : outputs.matrices) bytes += matrix.values.view.size_bytes();
  return bytes;
}

// A size from /proc/self/status. getrusage() would report the peak of the process that started this
// one, if that was higher.
int64_t memory_bytes(std::string_view field) {
  std::ifstream status("/proc/self/status");
  int64_t kib = 0;
  for (std::string word; status >> word && kib == 0;) {
    if (word == field) status >> kib;
  }
  return kib * 1024;
}

// What each process reports.
enum RankFigure { kIdleBytes, kPeakBytes, kPlannedBytes, kBatchBytes, kMedianNs };
using RankFigures = std::vector<std::vector<int64_t>>;

void write_processes(const RankFigures& ranks, JsonWriter& json) {
  json.key("processes").begin_array();
  for (const std::vector<int64_t>& rank : ranks) {
    json.begin_object(JsonLayout::kOneLine).field("idle_memory_bytes", rank[kIdleBytes]);
    json.field("peak_memory_bytes", rank[kPeakBytes]).field("planned_bytes", rank[kPlannedBytes]);
    json.field("batch_bytes", rank[kBatchBytes]);
    json.field("p50_us", static_cast<double>(rank[kMedianNs]) / 1000).end();
  }
  json.end();
}

void print_processes(const RankFigures& ranks) {
  for (size_t r = 0; r < ranks.size(); ++r) {
    fmt::print("Rank {:<6} peak {} above idle, for {} planned and {} of batches\n", r,
               format_bytes(ranks[r][kPeakBytes] - ranks[r][kIdleBytes]),
               format_bytes(ranks[r][kPlannedBytes]), format_bytes(ranks[r][kBatchBytes]));
  }
}

int64_t planned_bytes(const ShardResult& sharded, int rank) {
  const Model& model = sharded.model.model();
  const Topology& topology = sharded.model.topology();
  return rank_footprints(model, topology, place_plan(model, topology, sharded.plan))[rank]
      .total_bytes();
}

class BenchCommand final : public ServingCommand {
 public:
  void declare(FlagSet& flags) override {
    inputs_.declare_weights(flags);
    inputs_.declare_plan(flags);
    flags.add(
        {"--input", "FILE", "A batch; repeat it to take turns. Default: random ones", false, true},
        [this](const std::string& path) { batch_paths_.push_back(path); });
    flags.add_whole({"--warmup", "N", "Untimed calls. Default: 3"}, timing_.warmup_calls,
                    int64_t{0});
    flags.add_whole({"--iterations", "N", "Timed calls. Default: a second's worth"}, timing_.calls,
                    int64_t{1});
    flags.add_whole({"--callers", "N", "Threads that call at once. Default: 1"}, timing_.callers, 1,
                    1024);
    flags.add({"--instruction-set", "NAME", "AVX3, AVX2 or SSE2. Default: this CPU's best"},
              force_instruction_set);
    inputs_.declare_max_rows(flags);
    declare_common(flags);
  }

  int run() override {
    const int64_t idle_bytes = memory_bytes("VmRSS:");
    Workload workload = open_workload();
    const std::shared_ptr<Executor> executor = make_thread_pool(workload.options.runtime.threads);
    workload.options.runtime.executor = executor;
    if (shared_.package_path)
      return PackageCommands{shared_, ranks_, workload}.bench(batch_paths_, timing_);
    const bool one_each =
        batch_paths_.empty() || std::ranges::any_of(batch_paths_, [&](const std::string& path) {
          return ranks_.has_one_each(path, workload.options.topology.serving);
        });
    std::vector<Batch> batches;
    ranks_.together("bench", [&] {
      if (ranks_.has_batch(workload.options.topology.serving, one_each))
        batches = make_batches(workload);
    });
    const ShardResult sharded = workload.shard();
    Latency latency;
    int64_t output_bytes = 0;
    ServingStats served;
    ranks_.look_up(sharded.model, [&] {
      if (batches.empty()) return;
      const bool spills = total_of(sharded.model.stats()).spilled_bytes > 0;
      // A row cache is far larger than the CPU's, so with one no random batch is used twice.
      const bool renews = spills && batch_paths_.empty();
      if (renews && timing_.callers > 1) refuse("--callers needs --input when tables spill");
      if (renews) batches.resize(1);
      ServingStats warm;
      TimingOptions timing = timing_;
      timing.before_call = [&](int64_t calls) {
        if (calls == timing_.warmup_calls) warm = sharded.model.stats();
        if (renews) batches.front() = make_random_batch(workload.model, {seeds_.bits()});
      };
      latency = time_forward(sharded.model, batches, timing, ranks_);
      served = sharded.model.stats().since(warm);
      output_bytes = size_of(sharded.model.forward(batches.front()));
    });
    int64_t batch_bytes = 0;
    for (const Batch& batch : batches) batch_bytes += size_of(batch);
    const bool on_cpu = sharded.model.topology().compute_device == DeviceType::kCpu;
    const std::string kernels = on_cpu ? active_instruction_set() : "CUDA";
    const int64_t peak_bytes = memory_bytes("VmHWM:");
    const RankFigures processes =
        ranks_.gather({idle_bytes, peak_bytes, planned_bytes(sharded, ranks_.rank()), batch_bytes,
                       std::llround(latency.p50_us * 1000)});
    if (ranks_.rank() != 0) return kExitSuccess;

    const std::optional<double> hit_rate = total_of(served).hit_rate();
    if (shared_.json) {
      JsonWriter json;
      json.begin_object().field("version", kFormatVersion);
      write_sharding(sharded, json);
      json.field("threads", executor->concurrency());
      json.field("instruction_set", kernels).field("batches", batches.size());
      write_latency(latency, json);
      json.field("batch_bytes", batch_bytes).field("output_bytes", output_bytes);
      if (hit_rate) json.field("hit_rate", *hit_rate);
      if (!served.disk_reader.empty())
        json.field("disk_reader", served.disk_reader).field("direct_io", served.direct_io);
      if (ranks_.in_group()) {
        write_processes(processes, json);
        json.field("ranks_in_shared_memory", ranks_.group.communicator->ranks_in_shared_memory());
      }
      fmt::print("{}", json.field("peak_memory_bytes", peak_bytes).end().finish());
      return kExitSuccess;
    }
    fmt::print("Sharded     {}\n", describe_sharding(sharded));
    fmt::print("Running     {}, {}\n", counted(executor->concurrency(), "thread"), kernels);
    fmt::print("Latency     {}\n", describe_latency(latency));
    fmt::print("Throughput  {:.0f} samples/s, {:.1f} million ids/s\n", latency.samples_per_second,
               latency.ids_per_second / 1e6);
    fmt::print("Memory      peak {}, with {} of batches and {} of output\n",
               format_bytes(peak_bytes), format_bytes(batch_bytes), format_bytes(output_bytes));
    if (hit_rate) {
      fmt::print("Row cache   {:.1f}% hits{}{}{}\n", 100 * *hit_rate,
                 served.disk_reader.empty() ? "" : ", read with ", served.disk_reader,
                 served.direct_io ? " and O_DIRECT" : "");
    }
    if (ranks_.in_group()) print_processes(processes);
    return kExitSuccess;
  }

 private:
  std::vector<Batch> make_batches(const Workload& workload) {
    std::vector<Batch> batches;
    batches.reserve(batch_paths_.size());
    for (const std::string& path : batch_paths_)
      batches.push_back(read_batch(ranks_.own_path(path)));
    if (!batches.empty()) return batches;
    const int64_t most =
        timing_.calls ? saturating_add(*timing_.calls, timing_.warmup_calls) : 20'000;
    const bool shared = workload.options.topology.serving == Serving::kSameBatch;
    seeds_ = Random(static_cast<uint64_t>(shared_.seed) + (shared ? 0 : ranks_.rank()));
    for (int64_t bytes = 0;
         std::ssize(batches) < most && (bytes < kRandomBatchBytes || batches.size() < 2);) {
      bytes += size_of(batches.emplace_back(make_random_batch(workload.model, {seeds_.bits()})));
    }
    if (ranks_.rank() == 0) {
      note("No --input: using random batches (seed {}) with Zipf ids.\n", shared_.seed);
    }
    return batches;
  }

  std::vector<std::string> batch_paths_;
  TimingOptions timing_;
  Random seeds_{0};
};

}  // namespace

std::unique_ptr<Command> make_bench_command() { return std::make_unique<BenchCommand>(); }

}  // namespace shardwright::cli
