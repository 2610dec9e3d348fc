#include <algorithm>

#include <fmt/format.h>

#include "shardwright/cli/command.h"
#include "shardwright/cli/console.h"
#include "shardwright/cli/progress_line.h"
#include "shardwright/cli/workload.h"
#include "shardwright/inference/quantize.h"

namespace shardwright::cli {
namespace {

std::string format_json(const QuantizeReport& report) {
  const std::vector<TableRef> tables = list_tables(report.model);
  JsonWriter json;
  json.begin_object().field("version", kFormatVersion).key("tables").begin_array();
  for (size_t t = 0; t < tables.size(); ++t) {
    json.begin_object(JsonLayout::kOneLine);
    json.field("module", tables[t].module->path).field("name", tables[t].config->name);
    json.field("data_type", tables[t].config->type());
    json.field("source_bytes", report.tables[t].source_bytes);
    json.field("written_bytes", report.tables[t].written_bytes);
    json.field("relative_rms_error", report.tables[t].relative_rms_error).end();
  }
  return json.end().end().finish();
}

std::string format_table(const QuantizeReport& report, const std::string& output) {
  const std::vector<TableRef> tables = list_tables(report.model);
  std::vector<std::string> names;
  size_t width = 5;
  for (const TableRef table : tables) {
    names.push_back(printable(table.module->path + "/" + table.config->name));
    width = std::max(width, names.back().size());
  }
  constexpr const char* kRow = "{:<{}}  {:<4}  {:>11}  {:>11}  {}\n";
  std::string text =
      fmt::format(kRow, "table", width, "type", "before", "after", "relative RMS error");
  QuantizedTable total;
  for (size_t t = 0; t < tables.size(); ++t) {
    const QuantizedTable& table = report.tables[t];
    text += fmt::format(kRow, names[t], width, tables[t].config->type(),
                        format_bytes(table.source_bytes), format_bytes(table.written_bytes),
                        table.relative_rms_error ? fmt::format("{:.3g}", *table.relative_rms_error)
                                                 : "(quantized already)");
    total.source_bytes += table.source_bytes;
    total.written_bytes += table.written_bytes;
  }
  return text + fmt::format("Wrote {}: {} of tables, from {}.\n", printable(output),
                            format_bytes(total.written_bytes), format_bytes(total.source_bytes));
}

// Such a config now contradicts the checkpoint, which a later command would refuse.
void note_overridden_types(const Model& asked, const Model& written) {
  const std::vector<TableRef> before = list_tables(asked);
  const std::vector<TableRef> after = list_tables(written);
  for (size_t t = 0; t < before.size(); ++t) {
    const std::optional<DataType>& stated = before[t].config->data_type;
    if (!stated || stated == after[t].config->data_type) continue;
    note("Note: {} is {}, not the config's {}; give the new file as CONFIG.\n", after[t].label(),
         after[t].config->type(), *stated);
  }
}

class QuantizeCommand final : public Command {
 public:
  void declare(FlagSet& flags) override {
    inputs_.declare_weights(flags);
    flags.add_text({"-o,--output", "FILE", "The quantized checkpoint to write", true}, output_);
    flags.add_switch("--split", options_.split, "Put scales and biases in tensors of their own");
    flags.add_number({"--max-error", "E",
                      "Give each table the smallest type whose relative RMS error is within E"},
                     options_.max_error);
    shared_.declare(flags);
  }

  int run() override {
    shared_.protect_inputs(output_);
    const Workload workload = Workload::open(shared_, inputs_);
    const QuantizeReport report = quantize(workload);
    note_overridden_types(workload.model, report.model);
    return kExitSuccess;
  }

 private:
  QuantizeReport quantize(const Workload& workload) const {
    ProgressLine progress("Quantizing");
    QuantizeOptions options = options_;
    options.topology = workload.options.topology;
    options.threads = shared_.runtime.threads;
    options.progress = progress.callback();
    options.before_commit = [&](const QuantizeReport& report) {
      progress.clear();
      print_result(shared_.json ? format_json(report) : format_table(report, output_), output_);
    };
    return quantize_checkpoint(workload.model, *workload.file, output_, options);
  }

  SharedFlags shared_;
  WorkloadFlags inputs_;
  QuantizeOptions options_;
  std::string output_;
};

}  // namespace

std::unique_ptr<Command> make_quantize_command() { return std::make_unique<QuantizeCommand>(); }

}  // namespace shardwright::cli
