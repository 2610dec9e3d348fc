#include "shardwright/formats/batch_file.h"

#include <algorithm>
#include <array>

#include "shardwright/formats/json_writer.h"
#include "shardwright/formats/safetensors.h"

namespace shardwright {
namespace {

constexpr std::array<std::string_view, 6> kTensorNames = {
    "values", "lengths", "offsets", "weights", "stride_per_key", "inverse_indices"};

void check_tensor(const SafetensorsFile& file, const TensorSpec& tensor) {
  if (std::ranges::count(kTensorNames, tensor.name) == 0) {
    refuse(
        "{}: unknown tensor {}{}; a batch has values, lengths or offsets, and perhaps weights, "
        "stride_per_key and inverse_indices",
        file.origin(), in_quotes(tensor.name), did_you_mean(tensor.name, kTensorNames));
  }
  const bool is_weights = tensor.name == "weights";
  const bool is_matrix = tensor.name == "inverse_indices";
  if ((is_weights ? tensor.type() != ScalarType::kFloat32 : !is_index_type(tensor.type())) ||
      tensor.shape.size() != (is_matrix ? 2 : 1)) {
    refuse("{}: {} is {}, but must be an {} {}", file.origin(), tensor.name, tensor.describe(),
           is_weights ? "fp32" : "int32 or int64", is_matrix ? "matrix [keys, batch]" : "vector");
  }
}

std::vector<std::string> read_keys(const SafetensorsFile& file) {
  const auto keys = file.metadata().find("keys");
  if (keys == file.metadata().end()) {
    refuse("{} has no metadata 'keys'; save it with metadata={{\"keys\": json.dumps(kjt.keys())}}",
           file.origin());
  }
  return parse_json(keys->second, file.origin() + ": metadata 'keys'").as_strings();
}

}  // namespace

Batch read_batch(const SafetensorsFile& file, std::span<const std::string> others) {
  for (const TensorSpec& tensor : file.tensors()) {
    if (std::ranges::count(others, tensor.name) == 0) check_tensor(file, tensor);
  }
  if (file.find("lengths").has_value() == file.find("offsets").has_value()) {
    refuse("{} has {}; a batch needs one of them", file.origin(),
           file.find("lengths") ? "both lengths and offsets" : "neither lengths nor offsets");
  }
  Batch batch{.keys = read_keys(file)};
  const auto read_optional = [&](const std::string& name) -> std::optional<TensorView> {
    if (!file.find(name)) return std::nullopt;
    return batch.own(file.read_tensor(name));
  };
  batch.values = batch.own(file.read_tensor("values"));
  batch.lengths = read_optional("lengths");
  batch.offsets = read_optional("offsets");
  batch.weights = read_optional("weights");
  batch.inverse_indices = read_optional("inverse_indices");
  if (const std::optional<TensorView> strides = read_optional("stride_per_key")) {
    for (int64_t key = 0; key < strides->rows(); ++key) {
      batch.stride_per_key.push_back(index_at(*strides, key));
    }
  }
  return batch;
}

Batch read_batch(const std::filesystem::path& path) {
  return is_safetensors(path) ? read_batch(SafetensorsFile(path), {})
                              : parse_batch(read_json_file(path));
}

void write_batch(const std::filesystem::path& path, const Batch& batch) {
  std::optional<TensorView> strides;
  if (!batch.stride_per_key.empty()) strides = view_of(batch.stride_per_key);
  const std::array<std::optional<TensorView>, kTensorNames.size()> views = {
      batch.values, batch.lengths, batch.offsets, batch.weights, strides, batch.inverse_indices};
  std::vector<TensorSpec> tensors;
  for (size_t i = 0; i < views.size(); ++i) {
    if (views[i]) tensors.push_back(TensorSpec::of(std::string(kTensorNames[i]), *views[i]));
  }
  SafetensorsWriter writer(path, std::move(tensors),
                           {{"keys", JsonWriter().value(batch.keys).finish()}});
  for (size_t i = 0; i < views.size(); ++i) {
    if (views[i]) writer.append(std::string(kTensorNames[i]), *views[i]);
  }
  writer.commit();
}

}  // namespace shardwright
