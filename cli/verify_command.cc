#include <fmt/format.h>

#include "shardwright/cli/command.h"
#include "shardwright/cli/latency.h"
#include "shardwright/cli/progress_line.h"
#include "shardwright/cli/workload.h"
#include "shardwright/formats/batch_file.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/inference/verify.h"

namespace shardwright::cli {
namespace {

class VerifyCommand final : public Command {
 public:
  void declare(FlagSet& flags) override {
    inputs_.declare_weights(flags);
    inputs_.declare_plan(flags);
    flags.add_text({"--input", "FILE", "The batch. Default: a random one"}, batch_path_);
    inputs_.declare_max_rows(flags);
    shared_.declare(flags);
  }

  int run() override {
    const Workload workload = Workload::open(shared_, inputs_);
    const Batch batch = batch_path_ ? read_batch(*batch_path_) : random_batch(workload.model);
    const int64_t samples = measure_batch(batch).samples;
    const ShardResult sharded = workload.shard();
    const Outputs outputs = sharded.model.forward(batch);
    const Comparison comparison = compare(workload, batch, outputs);
    const Latency latency = time_forward(sharded.model, {&batch, 1}, {.seconds = 0.2});
    // In one process every plan sums in id order, so nothing short of identity will do.
    const bool passed = comparison.not_identical == 0 && comparison.out_of_bound == 0;

    if (shared_.json) {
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
    } else {
      fmt::print("Sharded  {}\n", describe_sharding(sharded));
      fmt::print("Batch    {}, {}{}\n", counted(samples, "sample"),
                 counted(batch.values.rows(), "id"),
                 outputs.skipped_ids > 0 ? fmt::format(", {} skipped", outputs.skipped_ids) : "");
      fmt::print("Latency  {} of this batch\n", describe_latency(latency));
      if (passed) {
        fmt::print(
            "OK       all {} values equal the unsharded reference bit for bit; at most {:.2g} "
            "from float64\n",
            comparison.values, comparison.largest_error);
      }
    }
    if (passed) return kExitSuccess;
    fail(ErrorKind::kInternal, "{} of {} values differ from the reference, {} beyond rounding: {}",
         comparison.not_identical, comparison.values, comparison.out_of_bound,
         comparison.first_fault);
  }

 private:
  Batch random_batch(const Model& model) const {
    fmt::print(stderr, "No --input: using a random batch (seed {}).\n", shared_.seed);
    return make_random_batch(model, {static_cast<uint64_t>(shared_.seed), /*vary_lengths=*/true});
  }

  static Comparison compare(const Workload& workload, const Batch& batch, const Outputs& outputs) {
    ProgressLine progress("Comparing");
    return compare_with_reference(workload.model, *workload.weights, batch, outputs.named(),
                                  progress.callback());
  }

  SharedFlags shared_;
  WorkloadFlags inputs_;
  std::optional<std::string> batch_path_;
};

}  // namespace

std::unique_ptr<Command> make_verify_command() { return std::make_unique<VerifyCommand>(); }

}  // namespace shardwright::cli
