#include <fstream>

#include <fmt/format.h>

#include "shardwright/cli/command.h"
#include "shardwright/cli/latency.h"
#include "shardwright/cli/workload.h"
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

// getrusage() would report the peak of the process that started this one, if that was higher.
int64_t peak_memory_bytes() {
  std::ifstream status("/proc/self/status");
  int64_t kib = 0;
  for (std::string word; status >> word && kib == 0;) {
    if (word == "VmHWM:") status >> kib;
  }
  return kib * 1024;
}

class BenchCommand final : public Command {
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
    flags.add({"--instruction-set", "NAME", "AVX3, AVX2 or SSE2. Default: this CPU's best"},
              force_instruction_set);
    inputs_.declare_max_rows(flags);
    shared_.declare(flags);
  }

  int run() override {
    Workload workload = Workload::open(shared_, inputs_);
    const std::shared_ptr<Executor> executor = make_thread_pool(shared_.runtime.threads);
    workload.options.runtime.executor = executor;
    const std::vector<Batch> batches = make_batches(workload.model);
    const ShardResult sharded = workload.shard();
    const Latency latency = time_forward(sharded.model, batches, timing_);
    const int64_t output_bytes = size_of(sharded.model.forward(batches.front()));
    int64_t batch_bytes = 0;
    for (const Batch& batch : batches) batch_bytes += size_of(batch);

    if (shared_.json) {
      JsonWriter json;
      json.begin_object().field("version", kFormatVersion);
      write_sharding(sharded, json);
      json.field("threads", executor->concurrency());
      json.field("instruction_set", active_instruction_set()).field("batches", batches.size());
      write_latency(latency, json);
      json.field("batch_bytes", batch_bytes).field("output_bytes", output_bytes);
      fmt::print("{}", json.field("peak_memory_bytes", peak_memory_bytes()).end().finish());
      return kExitSuccess;
    }
    fmt::print("Sharded     {}\n", describe_sharding(sharded));
    fmt::print("Running     {}, {}\n", counted(executor->concurrency(), "thread"),
               active_instruction_set());
    fmt::print("Latency     {}\n", describe_latency(latency));
    fmt::print("Throughput  {:.0f} samples/s, {:.1f} million ids/s\n", latency.samples_per_second,
               latency.ids_per_second / 1e6);
    fmt::print("Memory      peak {}, with {} of batches and {} of output\n",
               format_bytes(peak_memory_bytes()), format_bytes(batch_bytes),
               format_bytes(output_bytes));
    return kExitSuccess;
  }

 private:
  std::vector<Batch> make_batches(const Model& model) const {
    std::vector<Batch> batches;
    batches.reserve(batch_paths_.size());
    for (const std::string& path : batch_paths_) batches.push_back(read_batch(path));
    if (!batches.empty()) return batches;
    const int64_t most =
        timing_.calls ? saturating_add(*timing_.calls, timing_.warmup_calls) : 20'000;
    Random seeds(shared_.seed);
    for (int64_t bytes = 0;
         std::ssize(batches) < most && (bytes < kRandomBatchBytes || batches.size() < 2);) {
      bytes += size_of(batches.emplace_back(make_random_batch(model, {seeds.bits()})));
    }
    fmt::print(stderr, "No --input: using random batches ({}, seed {}) with Zipf ids.\n",
               batches.size(), shared_.seed);
    return batches;
  }

  SharedFlags shared_;
  WorkloadFlags inputs_;
  std::vector<std::string> batch_paths_;
  TimingOptions timing_;
};

}  // namespace

std::unique_ptr<Command> make_bench_command() { return std::make_unique<BenchCommand>(); }

}  // namespace shardwright::cli
