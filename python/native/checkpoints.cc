// Writing quantized checkpoints.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <tuple>
#include <vector>

#include "shardwright/inference/checkpoint.h"
#include "shardwright/inference/quantize.h"
#include "shardwright/python/native/bindings.h"
#include "shardwright/python/native/python_weights.h"

namespace shardwright::python {
namespace {

using Path = std::filesystem::path;
// Module path, table, data type, bytes read, bytes written, relative RMS error.
using TableReport =
    std::tuple<std::string, std::string, std::string, int64_t, int64_t, std::optional<double>>;

std::vector<TableReport> quantize(const std::string& config_json, nb::handle weights,
                                  const Path& output, bool split, std::optional<double> max_error) {
  const PythonWeights source(weights);
  const nb::gil_scoped_release released;
  const Config config = config_from(config_json);
  const QuantizeReport report =
      quantize_checkpoint(config.model, source, output,
                          {.split = split,
                           .max_error = max_error,
                           .topology = config.topology,
                           .other_tensors = source.tensors(),
                           .write_other = [&](const TensorSpec& tensor, SafetensorsWriter& writer) {
                             source.copy_to(tensor, writer);
                           }});

  std::vector<TableReport> tables;
  for (const TableRef table : list_tables(report.model)) {
    const QuantizedTable& written = report.tables[tables.size()];
    tables.emplace_back(table.module->path, table.config->name, name_of(table.config->type()),
                        written.source_bytes, written.written_bytes, written.relative_rms_error);
  }
  return tables;
}

std::string reconcile(const std::string& config_json, const Path& checkpoint) {
  const Config config = config_from(config_json);
  return format_config(reconcile_with_checkpoint(config.model, SafetensorsFile(checkpoint)),
                       config.topology);
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  using namespace nb::literals;  // NOLINT(google-build-using-namespace)
  module.def("quantize", quantize, "config"_a, "weights"_a, "output"_a, "split"_a,
             "max_error"_a.none());
  module.def("reconcile", reconcile, WithoutGil());
}

}  // namespace shardwright::python
