#include <algorithm>
#include <bit>
#include <unordered_set>

#include <fmt/format.h>

#include "shardwright/cli/console.h"
#include "shardwright/cli/latency.h"
#include "shardwright/cli/package_commands.h"
#include "shardwright/cli/progress_line.h"
#include "shardwright/cli/serving_command.h"
#include "shardwright/formats/batch_file.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/inference/verify.h"

namespace shardwright::cli {
namespace {

// Loading verifies the tables, unless they are mapped.
void verify_other_tensors(const Workload& workload, const GiveUpCheck& check) {
  std::unordered_set<std::string> of_tables;
  if (!workload.options.runtime.files.mmap) {
    for (const TableReader& reader : open_tables(workload.model, *workload.file)) {
      of_tables.insert(reader.tensor_names().begin(), reader.tensor_names().end());
    }
  }
  for (const TensorSpec& tensor : workload.file->tensors()) {
    check();
    if (!of_tables.contains(tensor.name)) workload.file->verify(tensor.name);
  }
}

class VerifyCommand final : public ServingCommand {
 public:
  void declare(FlagSet& flags) override {
    inputs_.declare_weights(flags);
    inputs_.declare_plan(flags);
    flags.add_text({"--input", "FILE", "The batch. Default: a random one"}, batch_path_);
    inputs_.declare_max_rows(flags);
    declare_common(flags);
  }

  int run() override {
    if (ranks_.group.wire_dtype)
      refuse("--wire-dtype waives what `verify` checks; try it with `run`");
    const Workload workload = open_workload();
    const Serving serving = workload.options.topology.serving;
    if (shared_.package_path) {
      if (batch_path_)
        refuse("a package is verified on its own example; for --input, name its model.safetensors");
      ranks_.together("verify", [&](const GiveUpCheck& check) {
        if (workload.file != nullptr) verify_other_tensors(workload, check);
      });
      return PackageCommands{shared_, ranks_, workload}.verify();
    }
    // Only a rank that has the weights can compare.
    const int holder = ranks_.group.source_rank.value_or(0);
    const bool one_each =
        batch_path_ ? ranks_.has_one_each(*batch_path_, serving) : !ranks_.group.source_rank;
    if (one_each && ranks_.group.source_rank) {
      refuse(
          "--input has {{rank}} in it, but with --source-rank only that rank can verify a batch");
    }
    const bool has_batch = ranks_.has_batch(serving, one_each, holder);
    const bool leads = ranks_.rank() == holder;
    Batch batch;
    int64_t samples = 0;
    ranks_.together("verify", [&] {
      if (!has_batch) return;
      batch =
          batch_path_ ? read_batch(ranks_.own_path(*batch_path_)) : random_batch(workload, leads);
      samples = measure_batch(batch).samples;
    });

    ranks_.together("verify", [&](const GiveUpCheck& check) {
      if (leads && workload.file != nullptr) verify_other_tensors(workload, check);
    });
    const ShardResult sharded = workload.shard();
    Outputs outputs;
    Latency latency;
    ranks_.look_up(sharded.model, [&] {
      if (!has_batch) return;
      outputs = to_host(sharded.model.forward(batch));
      latency = time_forward(sharded.model, {&batch, 1}, {.seconds = 0.2}, ranks_);
    });
    // On the CPUs of one process every plan sums in id order, so nothing short of identity will do.
    const bool in_id_order =
        !ranks_.in_group() && workload.options.topology.compute_device == DeviceType::kCpu;
    const std::vector<bool> reordered =
        in_id_order ? std::vector<bool>() : reordered_tables(workload.model, sharded.plan);
    Comparison own;
    ranks_.together("verify", [&](const GiveUpCheck& check) {
      if (!has_batch || !ranks_.group.reads_weights()) return;
      ProgressLine line("Comparing");
      const auto progress = [&, show = line.callback()](int64_t done, int64_t total) {
        check();
        if (leads && show) show(done, total);
      };
      own = compare_with_reference(workload.model, *workload.weights, batch, outputs.named(),
                                   progress, reordered);
    });
    const Comparison comparison = add_up(own);
    const bool passed = comparison.not_identical == 0 && comparison.out_of_bound == 0;

    if (leads && shared_.json) {
      JsonWriter json;
      json.begin_object().field("version", kFormatVersion).field("passed", passed);
      write_sharding(sharded, json);
      json.field("samples", samples).field("ids", batch.values.rows());
      json.field("skipped_ids", outputs.skipped_ids).field("values", comparison.values);
      json.field("not_identical", comparison.not_identical);
      json.field("out_of_bound", comparison.out_of_bound);
      json.field("largest_error", comparison.largest_error);
      write_latency(latency, json);
      fmt::print("{}", json.end().finish());
    } else if (leads) {
      fmt::print("Sharded  {}\n", describe_sharding(sharded));
      fmt::print("Batch    {}, {}{}\n", counted(samples, "sample"),
                 counted(batch.values.rows(), "id"),
                 outputs.skipped_ids > 0 ? fmt::format(", {} skipped", outputs.skipped_ids) : "");
      fmt::print("Latency  {} of this batch\n", describe_latency(latency));
      if (passed) {
        fmt::print(
            "OK       all {} values equal the unsharded reference bit for bit{}; at most {:.2g} "
            "from float64\n",
            comparison.values,
            std::ranges::count(reordered, true) > 0 ? ", or within rounding if row-wise" : "",
            comparison.largest_error);
      }
    }
    ranks_.together("verify", [&] {
      if (own.not_identical == 0 && own.out_of_bound == 0) return;
      fail(ErrorKind::kInternal,
           "{} of {} values differ from the reference, {} beyond rounding: {}", own.not_identical,
           own.values, own.out_of_bound, own.first_fault);
    });
    return kExitSuccess;
  }

 private:
  Batch random_batch(const Workload& workload, bool leads) const {
    if (leads) note("No --input: using a random batch (seed {}).\n", shared_.seed);
    const bool shared = workload.options.topology.serving == Serving::kSameBatch;
    const uint64_t seed = static_cast<uint64_t>(shared_.seed) + (shared ? 0 : ranks_.rank());
    return make_random_batch(workload.model, {seed, /*vary_lengths=*/true});
  }

  Comparison add_up(const Comparison& own) const {
    Comparison total;
    for (const auto& rank : ranks_.gather({own.values, own.not_identical, own.out_of_bound,
                                           std::bit_cast<int64_t>(own.largest_error)})) {
      total += {rank[0], rank[1], rank[2], std::bit_cast<double>(rank[3])};
    }
    return total;
  }

  std::optional<std::string> batch_path_;
};

}  // namespace

std::unique_ptr<Command> make_verify_command() { return std::make_unique<VerifyCommand>(); }

}  // namespace shardwright::cli
