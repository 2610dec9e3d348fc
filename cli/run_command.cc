#include <algorithm>

#include <fmt/ranges.h>

#include "shardwright/cli/console.h"
#include "shardwright/cli/package_commands.h"
#include "shardwright/cli/serving_command.h"
#include "shardwright/core/batch_shape.h"
#include "shardwright/formats/batch_file.h"
#include "shardwright/formats/outputs_file.h"

namespace shardwright::cli {
namespace {

constexpr int64_t kOutputsShown = 30;
constexpr int64_t kRowsShown = 3;
constexpr int64_t kColumnsShown = 8;

std::vector<float> row_values(const TensorView& values, int64_t row, int64_t columns) {
  std::vector<float> result(std::min(columns, values.columns()));
  for (int64_t c = 0; c < std::ssize(result); ++c) result[c] = float_at(values, row, c);
  return result;
}

void print_summary(std::span<const NamedOutput> outputs) {
  const int64_t hidden = std::max<int64_t>(std::ssize(outputs) - kOutputsShown, 0);
  for (const NamedOutput& output : outputs.first(outputs.size() - hidden)) {
    const TensorView& values = output.values;
    fmt::print("{}: {}{}\n", printable(output.full_name), describe_tensor(values),
               output.lengths ? ", a row for each id" : "");
    for (int64_t row = 0; row < std::min(kRowsShown, values.rows()); ++row) {
      fmt::print("  {:10.5g}{}\n", fmt::join(row_values(values, row, kColumnsShown), " "),
                 values.columns() > kColumnsShown ? " ..." : "");
    }
    if (values.rows() > kRowsShown) fmt::print("  ...\n");
  }
  if (hidden > 0) fmt::print("and {}; -o saves them all\n", counted(hidden, "more output"));
}

void write_output(const NamedOutput& output, bool with_values, JsonWriter& json) {
  json.begin_object(JsonLayout::kOneLine).field("name", output.full_name);
  json.field("dtype", output.values.type).field("shape", output.values.shape());
  if (with_values) {
    json.key("values").begin_array();
    for (int64_t row = 0; row < output.values.rows(); ++row) {
      json.value(row_values(output.values, row, output.values.columns()));
    }
    json.end();
    if (const std::optional<TensorView>& lengths = output.lengths) {
      json.field("lengths", std::span(lengths->as<int64_t>(), lengths->rows()));
    }
  }
  json.end();
}

class RunCommand final : public ServingCommand {
 public:
  void declare(FlagSet& flags) override {
    inputs_.declare_weights(flags);
    inputs_.declare_plan(flags);
    flags.add_text({"--input", "FILE", "The batch, as safetensors or JSON", true}, batch_path_);
    flags.add_text({"-o,--output", "FILE", "Save the outputs as safetensors. Default: show some"},
                   output_);
    flags.add({"--group", "NAME=A,B", "Save these outputs side by side as one matrix; repeatable",
               false, true},
              [this](const std::string& text) { spec_.groups.push_back(parse_group(text)); });
    flags.add_switch("--unexpanded", unexpanded_, "A row for each bag, ignoring inverse_indices");
    declare_common(flags);
  }

  int run() override {
    const Workload workload = open_workload();
    const bool one_each = ranks_.has_one_each(batch_path_, workload.options.topology.serving);
    const bool has_batch = ranks_.has_batch(workload.options.topology.serving, one_each);
    const bool leads = ranks_.rank() == 0;
    std::optional<std::string> own_output;
    if (output_ && has_batch && (leads || Ranks::is_per_rank(*output_))) {
      own_output = ranks_.own_path(*output_);
    }
    spec_.expand = !unexpanded_;
    Batch batch;
    // All that can be refused is, before the long load.
    ranks_.together("run", [&] {
      if (one_each && !(output_ && Ranks::is_per_rank(*output_))) {
        refuse("--input has {{rank}} in it, so -o is needed, with {{rank}} in it too");
      }
      if (output_) protect_own_inputs(workload);
      if (own_output) const OutputFile writable(*own_output);
      if (shared_.package_path) {
        if (unexpanded_ || !spec_.groups.empty())
          refuse("--group and --unexpanded are not for a package");
        return;
      }
      if (has_batch) measure_batch(batch = read_batch(ranks_.own_path(batch_path_)));
      lay_out_outputs(workload.model, spec_, ScalarType::kFloat32);
    });
    if (shared_.package_path) {
      return PackageCommands{shared_, ranks_, workload}.run(
          has_batch ? std::optional(ranks_.own_path(batch_path_)) : std::nullopt, own_output);
    }

    const ShardResult sharded = workload.shard();
    Outputs outputs;
    std::vector<NamedOutput> named;
    ranks_.look_up(sharded.model, [&] {
      if (!has_batch) return;
      outputs = to_host(sharded.model.select(spec_).forward(batch));
      named = spec_.groups.empty() ? outputs.named() : groups(outputs);
    });
    int64_t skipped_ids = outputs.skipped_ids;
    if (workload.options.topology.serving != Serving::kSameBatch) {
      skipped_ids = 0;
      for (const auto& rank : ranks_.gather({outputs.skipped_ids})) skipped_ids += rank[0];
    }
    ranks_.together("run", [&] {
      if (leads && shared_.json) print_result(format_json(sharded, named, skipped_ids), own_output);
    });
    ranks_.together("run", [&] {
      if (own_output) write_outputs(*own_output, named);
    });
    if (leads && !shared_.json) report(sharded, named, skipped_ids);
    return kExitSuccess;
  }

 private:
  // From any rank's output, since the rank that writes a file may not be one that reads it.
  void protect_own_inputs(const Workload& workload) const {
    std::vector<std::optional<std::string>> inputs = {inputs_.weights_path, inputs_.plan_path,
                                                      ranks_.own_path(batch_path_)};
    if (workload.file != nullptr) {
      for (const auto& path : workload.file->paths()) inputs.emplace_back(path);
    }
    for (int rank = 0; rank < (Ranks::is_per_rank(*output_) ? ranks_.world_size() : 1); ++rank) {
      shared_.protect_inputs(Ranks::path_of(*output_, rank), inputs, workload.file != nullptr);
    }
  }

  static OutputGroup parse_group(const std::string& text) {
    size_t start = text.find('=');
    if (start == 0 || start == std::string::npos) {
      refuse("{} should be a name, '=' and outputs, such as user=age,history", in_quotes(text));
    }
    OutputGroup group{text.substr(0, start)};
    while (start != std::string::npos) {
      const size_t end = text.find(',', start + 1);
      group.outputs.push_back(text.substr(start + 1, end - start - 1));
      start = end;
    }
    return group;
  }

  static std::vector<NamedOutput> groups(const Outputs& outputs) {
    std::vector<NamedOutput> named;
    for (const OutputTensor& matrix : outputs.matrices) {
      named.push_back({outputs.layout->matrices[named.size()].name, matrix.values.view});
      if (matrix.lengths) named.back().lengths = matrix.lengths->view;
    }
    return named;
  }

  std::string format_json(const ShardResult& sharded, std::span<const NamedOutput> named,
                          int64_t skipped_ids) const {
    JsonWriter json;
    json.begin_object().field("version", kFormatVersion);
    write_sharding(sharded, json);
    json.field("skipped_ids", skipped_ids).key("outputs").begin_array();
    for (const NamedOutput& output : named) write_output(output, !output_, json);
    return json.end().end().finish();
  }

  void report(const ShardResult& sharded, std::span<const NamedOutput> named,
              int64_t skipped_ids) const {
    note("Sharded {}.\n", describe_sharding(sharded));
    if (skipped_ids > 0) note("Skipped {}.\n", counted(skipped_ids, "bad id"));
    if (!output_) return print_summary(named);
    note("Wrote {} to {}.\n", counted(std::ssize(named), "output"), printable(*output_));
  }

  std::string batch_path_;
  std::optional<std::string> output_;
  OutputSpec spec_;
  bool unexpanded_ = false;
};

}  // namespace

std::unique_ptr<Command> make_run_command() { return std::make_unique<RunCommand>(); }

}  // namespace shardwright::cli
