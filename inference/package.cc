#include "shardwright/inference/package.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "shardwright/core/error.h"
#include "shardwright/formats/batch_file.h"
#include "shardwright/formats/package_json.h"
#include "shardwright/inference/aoti_model.h"
#include "shardwright/inference/module_outputs.h"
#include "shardwright/inference/plain_batch.h"

namespace shardwright {
namespace {

std::vector<std::string> names_of(std::span<const TensorSignature> tensors) {
  std::vector<std::string> names(tensors.size());
  std::ranges::transform(tensors, names.begin(), &TensorSignature::name);
  return names;
}

// `others` are tensors of the file that are not inputs.
ModelInputs read_model_inputs(const PackageManifest& manifest, const std::filesystem::path& path,
                              std::vector<std::string> others = {}) {
  if (manifest.inputs.empty() && others.empty()) return {read_batch(path)};
  const SafetensorsFile file(path);
  ModelInputs inputs;
  for (const TensorSignature& input : manifest.inputs) {
    if (!file.find(input.name)) {
      refuse("{} has no tensor {}; the model takes that as {}", printable(file.origin()),
             in_quotes(input.name), input.describe());
    }
    inputs.tensors.push_back(read_dense_tensor(file, input.name));
    others.push_back(input.name);
  }
  if (manifest.features) inputs.features = read_batch(file, others);
  return inputs;
}

std::string_view library_in(std::string_view archive, const PackageManifest& manifest) {
  if (manifest.library_bytes > std::ssize(archive) - manifest.library_offset) {
    refuse("{} places the library outside {}", kPackageManifestFile, kPackageDenseFile);
  }
  return archive.substr(manifest.library_offset, manifest.library_bytes);
}

// Checks tensors against their signatures, and that each named size is the same in all of them.
class ShapeCheck {
 public:
  explicit ShapeCheck(const PackageManifest& manifest) : manifest_(manifest) {}

  void add(const TensorSignature& signature, const TensorSpec& tensor) {
    int64_t bytes = dtype_bits(tensor.dtype) / 8;
    bool fits = tensor.dtype == signature.dtype && tensor.shape.size() == signature.shape.size();
    for (size_t d = 0; fits && d < tensor.shape.size(); ++d) {
      const auto* name = std::get_if<std::string>(&signature.shape[d]);
      fits =
          name != nullptr ? tensor.shape[d] >= 0 : signature.shape[d] == Dimension(tensor.shape[d]);
      if (fits && name != nullptr) bind(*name, tensor, d);
      bytes = saturating_mul(bytes, tensor.shape[d]);
    }
    if (!fits)
      refuse("{} is {}, but the model takes {}", in_quotes(tensor.name), tensor.describe(),
             signature.describe());
    if (bytes == tensor.size_bytes) return;
    refuse("{} is {}, but has {}", in_quotes(tensor.name), tensor.describe(),
           counted(tensor.size_bytes, "byte"));
  }

 private:
  void bind(std::string_view name, const TensorSpec& tensor, size_t dimension) {
    const int64_t size = tensor.shape[dimension];
    const auto [entry, is_new] = sizes_.try_emplace(name, size, &tensor);
    if (const auto [first_size, first] = entry->second; first_size != size) {
      refuse("{} is {} and {} is {}, but the model needs {} where the second has {}",
             in_quotes(first->name), first->describe(), in_quotes(tensor.name), tensor.describe(),
             first_size, size);
    }
    const auto range = is_new ? manifest_.ranges.find(std::string(name)) : manifest_.ranges.end();
    if (range == manifest_.ranges.end()) return;
    const auto [least, most] = range->second;
    if (size >= least && size <= most) return;
    refuse("{} is {}, but dimension {} must be at {} {}", in_quotes(tensor.name), tensor.describe(),
           dimension, size < least ? "least" : "most", size < least ? least : most);
  }

  const PackageManifest& manifest_;
  std::map<std::string_view, std::pair<int64_t, const TensorSpec*>> sizes_;
};

std::vector<DenseTensor> look_all_up(const PackageManifest& manifest, const ModelInputs& inputs,
                                     const Model& tables, const DenseModel::LookUp& look_up) {
  std::vector<DenseTensor> outputs;
  for (size_t i = 0; i < manifest.lookups.size(); ++i) {
    const PackagedLookup& lookup = manifest.lookups[i];
    if (!lookup.input) {
      if (!inputs.features) refuse("the model takes a batch of ids, but none was given");
      for (const OutputTensor& matrix : look_up(i, *inputs.features).matrices) {
        outputs.push_back(DenseTensor::of("", matrix.values));
        if (matrix.lengths) outputs.push_back(DenseTensor::of("", *matrix.lengths));
      }
      continue;
    }
    const ModuleConfig& module =
        *std::ranges::find(tables.modules, lookup.module, &ModuleConfig::path);
    const TableConfig& table = module.tables.front();
    const Outputs rows = look_up(i, make_plain_batch(lookup, table, inputs.tensors));
    DenseTensor& result = outputs.emplace_back(DenseTensor::of("", rows.matrices.front().values));
    if (module.kind != ModuleKind::kSequence) continue;
    result.shape = find_tensor(inputs.tensors, *lookup.input)->shape;
    result.shape.push_back(table.embedding_dim);
  }
  return outputs;
}

// Compiled code fuses and reorders sums. This is of the output's largest value, or of 1.
double tolerance_of(const DenseTensor& output, bool has_16_bit_lookups) {
  if (output.dtype == "F16" || output.dtype == "BF16" || has_16_bit_lookups) return 2e-2;
  return output.dtype.starts_with('F') ? 1e-5 : 0;
}

}  // namespace

struct DenseModel::State {
  explicit State(const std::filesystem::path& folder)
      : manifest(read_package_manifest(folder)),
        compiled(manifest, library_in(manifest.read_checked(kPackageDenseFile), manifest)) {
    manifest.read_checked(kPackageTablesFile);
    manifest.read_checked(kPackageExampleFile);
    const std::vector<std::string> outputs = names_of(manifest.outputs);
    example_inputs = read_model_inputs(manifest, folder / kPackageExampleFile, outputs);
    const SafetensorsFile example(folder / kPackageExampleFile);
    for (const std::string& name : outputs)
      example_outputs.push_back(read_dense_tensor(example, name));
  }

  const PackageManifest manifest;
  const AotiModel compiled;
  ModelInputs example_inputs;
  std::vector<DenseTensor> example_outputs;
};

DenseModel::DenseModel(const std::filesystem::path& folder)
    : state_(std::make_shared<State>(folder)) {}

ModelInputs DenseModel::read_inputs(const std::filesystem::path& path) const {
  return read_model_inputs(state_->manifest, path);
}

const PackageManifest& DenseModel::manifest() const { return state_->manifest; }

const ModelInputs& DenseModel::example_inputs() const { return state_->example_inputs; }

const std::vector<DenseTensor>& DenseModel::example_outputs() const {
  return state_->example_outputs;
}

std::vector<OutputSpec> DenseModel::outputs_of(const Model& tables) const {
  std::vector<OutputSpec> specs;
  for (const PackagedLookup& lookup : manifest().lookups) {
    specs.push_back(module_outputs(tables, lookup.module, lookup.output_dtype));
  }
  return specs;
}

std::vector<DenseTensor> DenseModel::forward(const ModelInputs& inputs, const Model& tables,
                                             const LookUp& look_up) const {
  const PackageManifest& manifest = state_->manifest;
  ShapeCheck shapes(manifest);
  for (const TensorSignature& input : manifest.inputs) {
    const DenseTensor* const given = find_tensor(inputs.tensors, input.name);
    if (given == nullptr)
      refuse("input {} is missing; it is {}", in_quotes(input.name), input.describe());
    shapes.add(input, *given);
  }
  for (const DenseTensor& given : inputs.tensors) {
    if (std::ranges::count(manifest.inputs, given.name, &TensorSignature::name) > 0) continue;
    refuse("the model has no input {}", in_quotes(given.name));
  }
  std::vector<DenseTensor> arguments;
  arguments.reserve(manifest.inputs.size() + manifest.lookup_outputs.size());
  for (const TensorSignature& input : manifest.inputs)
    arguments.push_back(*find_tensor(inputs.tensors, input.name));

  std::ranges::move(look_all_up(manifest, inputs, tables, look_up), std::back_inserter(arguments));
  const std::span looked_up = std::span(arguments).subspan(manifest.inputs.size());
  if (looked_up.size() != manifest.lookup_outputs.size()) {
    refuse("the lookups in {} do not give its lookup_outputs", kPackageManifestFile);
  }
  for (size_t i = 0; i < looked_up.size(); ++i) {
    looked_up[i].name = manifest.lookup_outputs[i].name;
    shapes.add(manifest.lookup_outputs[i], looked_up[i]);
  }
  return state_->compiled.run(arguments);
}

double DenseModel::compare(std::span<const DenseTensor> outputs,
                           std::span<const DenseTensor> wanted) const {
  const bool has_16_bit_lookups = std::ranges::any_of(
      manifest().lookups,
      [](const PackagedLookup& lookup) { return lookup.output_dtype != ScalarType::kFloat32; });
  double largest = 0;
  for (size_t o = 0; o < outputs.size(); ++o) {
    const DenseTensor& stored = wanted[o];
    if (outputs[o].shape != stored.shape) {
      fail(ErrorKind::kInternal, "output {} is {}, but PyTorch's was {}", in_quotes(stored.name),
           outputs[o].describe(), stored.describe());
    }
    const std::vector<double> actual = outputs[o].values();
    const std::vector<double> expected = stored.values();
    double scale = 1;
    for (const double value : expected)
      scale = std::isfinite(value) ? std::max(scale, std::abs(value)) : scale;
    for (size_t i = 0; i < actual.size(); ++i) {
      if (actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]))) continue;
      const double difference = std::abs(actual[i] - expected[i]);
      largest = std::max(largest, difference);
      if (difference <= scale * tolerance_of(stored, has_16_bit_lookups)) continue;
      fail(ErrorKind::kInternal,
           "on the package's example, element {} of output {} is {}, but PyTorch's was {}", i,
           in_quotes(stored.name), actual[i], expected[i]);
    }
  }
  return largest;
}

Package::Package(DenseModel dense, ShardedModel tables)
    : dense_(std::move(dense)), tables_(std::move(tables)) {
  // It may have been replaced while it was being loaded.
  dense_.manifest().read_checked(kPackageTablesFile);
  for (const OutputSpec& spec : dense_.outputs_of(tables_.model())) {
    selections_.push_back(tables_.select(spec));
  }
}

std::vector<DenseTensor> Package::forward(const ModelInputs& inputs) const {
  Snapshot one_version = selections_.size() > 1 ? tables_.pin() : Snapshot();
  return dense_.forward(inputs, tables_.model(), [&](size_t lookup, const Batch& batch) {
    Outputs outputs = to_host(selections_[lookup].forward(batch));
    if (lookup + 1 == selections_.size()) one_version = {};
    return outputs;
  });
}

double Package::verify() const {
  return dense_.compare(forward(dense_.example_inputs()), dense_.example_outputs());
}

Package load_package(const std::filesystem::path& folder, const ShardOptions& options) {
  DenseModel dense(folder);
  return {std::move(dense), shard_quant_model(folder / kPackageTablesFile, options).model};
}

}  // namespace shardwright
