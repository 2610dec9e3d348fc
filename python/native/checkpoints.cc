// Reading and writing checkpoints.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>
#include <tuple>
#include <vector>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/interrupt.h"
#include "shardwright/inference/checkpoint.h"
#include "shardwright/inference/quantize.h"
#include "shardwright/python/native/bindings.h"
#include "shardwright/python/native/python_weights.h"
#include "shardwright/quant/row_codec.h"
#include "shardwright/quant/table_reader.h"

namespace shardwright::python {
namespace {

using Path = std::filesystem::path;
// Module path, table, data type, bytes read, bytes written, relative RMS error.
using TableReport =
    std::tuple<std::string, std::string, std::string, int64_t, int64_t, std::optional<double>>;

std::vector<TableReport> quantize(const std::string& config_json, nb::handle weights,
                                  const Path& output, bool split, std::optional<double> max_error,
                                  const Metadata& metadata) {
  const PythonWeights source(weights);
  const ReleasedGil released;
  const Config config = config_from(config_json);
  const QuantizeReport report = quantize_checkpoint(
      config.model, source, output,
      {.split = split,
       .max_error = max_error,
       .topology = config.topology,
       .other_tensors = source.tensors(),
       .write_other = [&](const TensorSpec& tensor,
                          SafetensorsWriter& writer) { source.copy_to(tensor, writer); },
       .metadata = metadata});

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

// One table's values, as a float matrix, from weights in any form.
Tensor decode_table(const Model& model, size_t table, const WeightSource& source) {
  const TableReader reader(std::make_shared<const AliasedWeights>(source, model),
                           list_tables(model).at(table));
  const TableConfig& config = *reader.table().config;
  const Tensor values = Tensor::matrix(ScalarType::kFloat32, config.rows(), config.embedding_dim);
  const int64_t step = ceil_div(int64_t{1} << 20, config.embedding_dim);
  for (int64_t begin = 0; begin < config.rows(); begin += step) {
    check_interrupt();
    const Tensor rows = reader.read_rows(begin, std::min(step, config.rows() - begin));
    for (int64_t r = 0; r < rows.view.rows(); ++r) {
      const RowScale scale = read_scale(config.type(), rows.view.at(r));
      float* out = values.view.as<float>() + (begin + r) * config.embedding_dim;
      for (int64_t c = 0; c < config.embedding_dim; ++c) {
        out[c] = read_code(config.type(), rows.view.at(r), c) * scale.scale + scale.bias;
      }
    }
  }
  return values;
}

nb::object dequantize(const std::string& config_json, size_t table, nb::handle weights) {
  const PythonWeights source(weights);
  return to_capsule([&] {
    const ReleasedGil released;
    return decode_table(config_from(config_json).model, table, source);
  }());
}

auto list_specs(const BoundFile& file) {
  std::vector<std::tuple<std::string, std::string, std::vector<int64_t>, int64_t>> specs;
  for (const TensorSpec& tensor : file.tensors()) {
    specs.emplace_back(tensor.name, tensor.dtype, tensor.shape, tensor.size_bytes);
  }
  return specs;
}

nb::object read_bytes(const BoundFile& file, const std::string& name, int64_t offset,
                      int64_t count) {
  const Tensor bytes = Tensor::vector(ScalarType::kUInt8, count);
  {
    const ReleasedGil released;
    file.read_bytes(name, offset, {bytes.view.data, static_cast<size_t>(count)});
  }
  return to_capsule(bytes);
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  using namespace nb::literals;  // NOLINT(google-build-using-namespace)
  module.def("quantize", quantize, "config"_a, "weights"_a, "output"_a, "split"_a,
             "max_error"_a.none(), "metadata"_a);
  module.def("dequantize", dequantize);
  nb::class_<BoundFile>(module, "SafetensorsFile")
      .def(nb::init<const Path&>(), WithoutGil())
      .def_static("recognizes", is_safetensors)
      .def("paths", &SafetensorsFile::paths)
      .def("metadata", &SafetensorsFile::metadata)
      .def("specs", list_specs)
      .def("read_bytes", read_bytes);
  module.def("reconcile", reconcile, WithoutGil());
  module.def(
      "reconcile_for_reload",
      [](const std::string& config_json, const Path& checkpoint) {
        reconcile_for_reload(config_from(config_json).model, SafetensorsFile(checkpoint));
      },
      WithoutGil());
}

}  // namespace shardwright::python
