#include "shardwright/server/model/signature.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include <fmt/ranges.h>

#include "shardwright/core/batch_shape.h"
#include "shardwright/core/model_outputs.h"
#include "shardwright/core/routing.h"
#include "shardwright/core/text.h"

namespace shardwright::server {
namespace {

Signature::Entry entry_of(const TensorSignature& tensor) {
  Signature::Entry entry{tensor.name, tensor.dtype};
  for (const Dimension& size : tensor.shape) {
    entry.shape.push_back(std::holds_alternative<int64_t>(size) ? std::get<int64_t>(size) : -1);
  }
  return entry;
}

std::string suggest(std::string_view name, const std::vector<Signature::Entry>& entries) {
  std::vector<std::string_view> names;
  names.reserve(entries.size());
  for (const Signature::Entry& entry : entries) names.push_back(entry.name);
  return did_you_mean(name, names);
}

template <typename T>
void append(const TensorView& vector, std::vector<T>& to) {
  for (int64_t i = 0; i < vector.rows(); ++i) {
    if constexpr (std::is_same_v<T, float>) {
      to.push_back(float_at(vector, i));
    } else {
      to.push_back(index_at(vector, i));
    }
  }
}

}  // namespace

// A request's inputs that have not been given a meaning yet.
class Signature::Tensors {
 public:
  Tensors(const InferRequest& request, const std::vector<Entry>& known) : known_(known) {
    for (const DenseTensor& tensor : request.inputs) left_.emplace(tensor.name, &tensor);
  }

  const DenseTensor* take(const std::string& name) {
    const auto node = left_.extract(name);
    return node ? node.mapped() : nullptr;
  }

  // As in a batch file.
  std::optional<TensorView> take_view(const std::string& name) {
    const DenseTensor* const tensor = take(name);
    if (tensor == nullptr) return std::nullopt;
    const bool is_weights = name == "weights" || name.ends_with(".weights");
    const bool is_matrix = name == "inverse_indices";
    const std::vector<int64_t>& shape = tensor->shape;
    if ((is_weights ? tensor->type() != ScalarType::kFloat32 : !is_index_type(tensor->type())) ||
        shape.size() != (is_matrix ? 2 : 1)) {
      refuse("input {} is {} {}, but must be an {} {}", in_quotes(name),
             datatype_of(tensor->dtype).name, shape, is_weights ? "FP32" : "INT32 or INT64",
             is_matrix ? "matrix [keys, samples]" : "vector");
    }
    return is_matrix ? TensorView::matrix(tensor->data, tensor->type(), shape[0], shape[1])
                     : TensorView::vector(tensor->data, tensor->type(), shape[0]);
  }

  TensorView require_view(const std::string& name) {
    const std::optional<TensorView> view = take_view(name);
    if (view) return *view;
    std::vector<std::string_view> given;
    for (const auto& [other, tensor] : left_) {
      if (!other.ends_with(".values") && !other.ends_with(".lengths")) given.push_back(other);
    }
    const std::string_view near =
        did_you_mean(name, given).empty() ? "" : nearest_word(name, given);
    refuse("input {} is missing{}", in_quotes(name),
           near.empty() ? "" : "; the request has " + in_quotes(near));
  }

  bool has_feature_inputs() const {
    return !left_.contains("values") && std::ranges::any_of(left_, [](const auto& entry) {
      return entry.first.ends_with(".values");
    });
  }

  void require_all_taken() const {
    if (left_.empty()) return;
    const std::string_view name = std::ranges::min(left_ | std::views::keys);
    refuse("the model has no use for input {} in this request{}", in_quotes(name),
           std::ranges::count(known_, name, &Entry::name) > 0 ? "" : suggest(name, known_));
  }

 private:
  const std::vector<Entry>& known_;
  std::unordered_map<std::string_view, const DenseTensor*> left_;
};

Signature::Signature(const Model& tables, ScalarType output_type, const PackageManifest* package) {
  const auto takes_features = [&](const ModuleConfig& module) {
    return package == nullptr ||
           std::ranges::any_of(package->lookups, [&](const PackagedLookup& lookup) {
             return !lookup.input && lookup.module == module.path;
           });
  };
  std::unordered_set<std::string_view> seen;
  for (const auto [module, table] : list_tables(tables)) {
    if (!takes_features(*module)) continue;
    for (const std::string& key : table->feature_names) {
      if (seen.insert(key).second) keys_.push_back(key);
      if (takes_batch_weights(*table, module->kind) && !module->is_plain)
        weighted_keys_.insert(key);
    }
  }
  if (!keys_.empty()) inputs_ = {{"values", "I64", {-1}}, {"lengths", "I64", {-1}}};
  if (package != nullptr) {
    for (const TensorSignature& input : package->inputs) {
      inputs_.push_back(entry_of(input));
      dense_inputs_.push_back(input.name);
    }
    std::ranges::transform(package->outputs, std::back_inserter(outputs_), entry_of);
  } else {
    for (const ModelOutput& output : list_outputs(tables)) {
      outputs_.push_back(
          {output.full_name, TensorSpec::of("", output_type, {}).dtype, {-1, output.dim}});
      if (output.is_sequence) outputs_.push_back({output.full_name + ".lengths", "I64", {-1}});
    }
  }
  if (keys_.empty()) return;
  inputs_.insert(inputs_.end(), {{"weights", "F32", {-1}, weighted_keys_.empty()},
                                 {"stride_per_key", "I64", {-1}, true},
                                 {"inverse_indices", "I64", {-1, -1}, true}});
}

std::vector<std::string> Signature::keys_of(const InferRequest& request) const {
  if (!request.keys) return keys_;
  std::vector<std::string> keys;
  for (const auto key : std::views::split(*request.keys, ',')) {
    check_tensor_count(std::ssize(keys) + 1);
    keys.push_back(checked_name({key.begin(), key.end()}, "a name in parameter 'keys'"));
  }
  return keys;
}

Batch Signature::bind_flat(Tensors& tensors, std::vector<std::string> keys) const {
  Batch batch{std::move(keys), tensors.require_view("values")};
  batch.offsets = tensors.take_view("offsets");
  batch.lengths = batch.offsets ? std::nullopt : std::optional(tensors.require_view("lengths"));
  batch.weights = tensors.take_view("weights");
  if (const auto strides = tensors.take_view("stride_per_key"))
    append(*strides, batch.stride_per_key);
  return batch;
}

Batch Signature::bind_by_feature(Tensors& tensors, std::vector<std::string> keys) const {
  Batch batch{std::move(keys)};
  std::vector<int64_t> values;
  std::vector<int64_t> lengths;
  std::optional<std::vector<float>> weights;
  for (const std::string& key : batch.keys) {
    Batch own{{key}, tensors.require_view(key + ".values"), tensors.require_view(key + ".lengths")};
    own.weights = weighted_keys_.contains(key) ? tensors.require_view(key + ".weights")
                                               : tensors.take_view(key + ".weights");
    try {
      measure_batch(own);  // Or one feature's surplus could make up for another's lack.
    } catch (const Error& error) {
      refuse("inputs {} and {}: {}", in_quotes(key + ".values"), in_quotes(key + ".lengths"),
             error.what());
    }
    if (own.weights) {
      if (!weights) weights.emplace();
      weights->resize(values.size(), 1);
      append(*own.weights, *weights);
    }
    append(own.values, values);
    append(*own.lengths, lengths);
    batch.stride_per_key.push_back(own.lengths->rows());
  }
  if (weights) {
    weights->resize(values.size(), 1);
    batch.weights = batch.own(*std::move(weights));
  }
  batch.values = batch.own(std::move(values));
  batch.lengths = batch.own(std::move(lengths));
  if (std::ranges::adjacent_find(batch.stride_per_key, std::not_equal_to()) ==
      batch.stride_per_key.end()) {
    batch.stride_per_key.clear();
  }
  return batch;
}

ModelInputs Signature::bind(const InferRequest& request) const {
  for (const RequestedOutput& output : request.outputs) {
    if (std::ranges::count(outputs_, output.name, &Entry::name) > 0) continue;
    refuse("the model has no output {}{}", in_quotes(output.name), suggest(output.name, outputs_));
  }
  Tensors tensors(request, inputs_);
  ModelInputs inputs;
  for (const std::string& name : dense_inputs_) {
    if (const DenseTensor* tensor = tensors.take(name)) inputs.tensors.push_back(*tensor);
  }
  if (!keys_.empty()) {
    inputs.features = tensors.has_feature_inputs() ? bind_by_feature(tensors, keys_of(request))
                                                   : bind_flat(tensors, keys_of(request));
    inputs.features->inverse_indices = tensors.take_view("inverse_indices");
  }
  tensors.require_all_taken();
  return inputs;
}

std::vector<DenseTensor> Signature::select(const InferRequest& request,
                                           std::vector<DenseTensor> outputs) {
  if (request.outputs.empty()) return outputs;
  std::vector<DenseTensor> selected;
  selected.reserve(request.outputs.size());
  for (const RequestedOutput& output : request.outputs)
    selected.push_back(*find_tensor(outputs, output.name));
  return selected;
}

}  // namespace shardwright::server
