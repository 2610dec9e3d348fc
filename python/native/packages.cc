// Whole models, and the files that they are made of.

#include <fcntl.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cerrno>
#include <cstdio>
#include <system_error>
#include <tuple>
#include <vector>

#include "shardwright/formats/package_json.h"
#include "shardwright/inference/aoti_model.h"
#include "shardwright/inference/package.h"
#include "shardwright/python/native/arrays.h"
#include "shardwright/python/native/bindings.h"
#include "shardwright/python/native/python_weights.h"

namespace shardwright::python {
namespace {

using Path = std::filesystem::path;
using Shape = std::vector<int64_t>;
// Name, type as in safetensors, shape, and the elements as contiguous bytes on the host.
using GivenTensor = std::tuple<std::string, std::string, Shape, Array>;

nb::list forward(const Package& package, const Batch* features,
                 const std::vector<GivenTensor>& tensors) {
  ModelInputs inputs;
  if (features != nullptr) inputs.features = *features;
  for (const auto& [name, dtype, shape, array] : tensors) {
    const TensorView bytes = view_of_array(array, name);
    inputs.tensors.push_back({{name, dtype, shape, bytes.size_bytes()}, bytes.data});
  }
  const std::vector<DenseTensor> outputs = [&] {
    const ReleasedGil released;
    return package.forward(inputs);
  }();
  nb::list results;
  for (const DenseTensor& output : outputs) {
    const Memory memory(output.owner, const_cast<std::byte*>(output.data));
    const Tensor bytes{
        MutableTensorView::vector(memory.get(), ScalarType::kUInt8, output.size_bytes), memory};
    results.append(nb::make_tuple(output.dtype, output.shape, to_capsule(bytes)));
  }
  return results;
}

void write_tensors(nb::handle weights, const Path& output, const Metadata& metadata) {
  const PythonWeights source(weights);
  const ReleasedGil released;
  SafetensorsWriter writer(output, source.tensors(), metadata,
                           SafetensorsWriter::Checksums::kStored);
  for (const TensorSpec& tensor : source.tensors()) source.copy_to(tensor, writer);
  writer.commit();
}

// At once. Python has no call for it.
void exchange_paths(const Path& first, const Path& second) {
  if (renameat2(AT_FDCWD, first.c_str(), AT_FDCWD, second.c_str(), RENAME_EXCHANGE) == 0) return;
  throw std::system_error(errno, std::generic_category(),
                          "cannot replace " + in_quotes(second.native()));
}

}  // namespace

void bind_packages(nb::module_& module) {
  using namespace nb::literals;  // NOLINT(google-build-using-namespace)
  nb::class_<DenseModel>(module, "DenseModel")
      .def(nb::init<const Path&>(), WithoutGil())
      .def("fixed_ties", [](const DenseModel& dense) { return dense.manifest().fixed_ties; })
      .def("call_form", [](const DenseModel& dense) {
        const PackageManifest& manifest = dense.manifest();
        std::vector<std::string> outputs;
        outputs.reserve(manifest.outputs.size());
        for (const TensorSignature& output : manifest.outputs) outputs.push_back(output.name);
        return std::tuple(manifest.arguments, manifest.features, manifest.output_structure,
                          outputs);
      });
  module.def("package_instruction_sets", package_instruction_sets);
  nb::class_<Package>(module, "Package")
      .def(nb::init<DenseModel, ShardedModel>(), WithoutGil())
      .def("forward", forward, "features"_a.none(), "tensors"_a)
      .def("verify", &Package::verify, WithoutGil());
  module.def("package_file_checksum", package_file_checksum, WithoutGil());
  module.def("write_tensors", write_tensors);
  module.def("exchange_paths", exchange_paths);
}

}  // namespace shardwright::python
