#include "shardwright/inference/torch/jagged_tensor.h"

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/batch_ops.h"
#include "shardwright/core/batch_shape.h"
#include "shardwright/core/error.h"
#include "shardwright/inference/torch/tensor_bridge.h"

namespace shardwright {
namespace {

TensorView share(Batch& batch, const at::Tensor& tensor, std::string_view what) {
  const TensorView view = view_tensor(tensor, what);
  batch.owners.push_back(owner_of(tensor));
  return view;
}

// All but the lengths or offsets.
Batch begin_batch(std::vector<std::string> keys, const at::Tensor& values,
                  const at::Tensor& weights, VariableBatch variable) {
  Batch batch{.keys = std::move(keys), .stride_per_key = std::move(variable.stride_per_key)};
  batch.values = share(batch, values, "the batch's values");
  if (weights.defined()) batch.weights = share(batch, weights, "the batch's weights");
  if (variable.inverse_indices.defined()) {
    batch.inverse_indices = share(batch, variable.inverse_indices, "the batch's inverse_indices");
  }
  return batch;
}

bool is_on(const Batch& batch, at::Device device) {
  const auto lies_there = [&](const std::optional<TensorView>& view) {
    return !view || torch_device(view->device) == device;
  };
  return lies_there(batch.values) && lies_there(batch.lengths) && lies_there(batch.offsets) &&
         lies_there(batch.weights) && lies_there(batch.inverse_indices);
}

// Checks all that can be without waiting for a GPU.
BatchShape shape_of(const Batch& batch) {
  BatchShape shape;
  is_on(batch, at::kCPU) ? measure_batch(batch, shape) : outline_batch(batch, shape);
  return shape;
}

std::vector<int64_t> per_key(const BatchShape& shape, int64_t KeyRange::* field) {
  std::vector<int64_t> counts;
  counts.reserve(shape.keys.size());
  for (const KeyRange& range : shape.keys) counts.push_back(range.*field);
  return counts;
}

}  // namespace

at::Tensor JaggedTensor::offsets() const {
  at::Tensor offsets = lengths_.new_zeros({lengths_.size(0) + 1}, at::kLong);
  offsets.slice(0, 1).copy_(lengths_.cumsum(0));
  return offsets;
}

KeyedJaggedTensor KeyedJaggedTensor::from_lengths_sync(std::vector<std::string> keys,
                                                       const at::Tensor& values,
                                                       const at::Tensor& lengths,
                                                       const at::Tensor& weights,
                                                       VariableBatch variable) {
  Batch batch = begin_batch(std::move(keys), values, weights, std::move(variable));
  batch.lengths = share(batch, lengths, "the batch's lengths");
  return KeyedJaggedTensor(std::move(batch));
}

KeyedJaggedTensor KeyedJaggedTensor::from_offsets_sync(std::vector<std::string> keys,
                                                       const at::Tensor& values,
                                                       const at::Tensor& offsets,
                                                       const at::Tensor& weights,
                                                       VariableBatch variable) {
  Batch batch = begin_batch(std::move(keys), values, weights, std::move(variable));
  batch.offsets = share(batch, offsets, "the batch's offsets");
  return KeyedJaggedTensor(std::move(batch));
}

at::Tensor KeyedJaggedTensor::values() const { return wrap_view(batch_->values, batch_); }

at::Tensor KeyedJaggedTensor::lengths() const {
  if (batch_->lengths) return wrap_view(*batch_->lengths, batch_);
  shape_of(*batch_);
  return offsets().diff();
}

at::Tensor KeyedJaggedTensor::offsets() const {
  if (batch_->offsets) return wrap_view(*batch_->offsets, batch_);
  shape_of(*batch_);
  return JaggedTensor(values(), lengths()).offsets();
}

at::Tensor KeyedJaggedTensor::weights() const {
  return batch_->weights ? wrap_view(*batch_->weights, batch_) : at::Tensor();
}

at::Tensor KeyedJaggedTensor::inverse_indices() const {
  return batch_->inverse_indices ? wrap_view(*batch_->inverse_indices, batch_) : at::Tensor();
}

at::Device KeyedJaggedTensor::device() const { return torch_device(batch_->values.device); }

KeyedJaggedTensor KeyedJaggedTensor::to(at::Device device) const {
  if (is_on(*batch_, device)) return *this;
  Batch moved = *batch_;
  moved.owners.clear();
  const auto move = [&](TensorView& view) {
    view = share(moved, wrap_view(view, batch_).to(device), "the batch");
  };
  move(moved.values);
  for (auto* view : {&moved.lengths, &moved.offsets, &moved.weights, &moved.inverse_indices}) {
    if (*view) move(**view);
  }
  return KeyedJaggedTensor(std::move(moved));
}

int64_t KeyedJaggedTensor::stride() const {
  const BatchShape shape = shape_of(*batch_);
  require_samples(*batch_, shape);
  return shape.samples;
}

std::vector<int64_t> KeyedJaggedTensor::stride_per_key() const {
  return per_key(shape_of(*batch_), &KeyRange::bags);
}

std::vector<int64_t> KeyedJaggedTensor::length_per_key() const {
  return per_key(shape_of(to(at::kCPU).batch()), &KeyRange::ids);
}

JaggedTensor KeyedJaggedTensor::operator[](std::string_view key) const {
  const KeyedJaggedTensor one =
      KeyedJaggedTensor(select_key(to(at::kCPU).batch(), key)).to(device());
  return {one.values(), one.lengths(), one.weights()};
}

KeyedJaggedTensor KeyedJaggedTensor::permute(const std::vector<size_t>& indices) const {
  return KeyedJaggedTensor(permute_keys(to(at::kCPU).batch(), indices)).to(device());
}

std::vector<KeyedJaggedTensor> KeyedJaggedTensor::split(
    const std::vector<size_t>& key_counts) const {
  std::vector<KeyedJaggedTensor> groups;
  groups.reserve(key_counts.size());
  for (Batch& group : split_keys(to(at::kCPU).batch(), key_counts)) {
    groups.push_back(KeyedJaggedTensor(std::move(group)).to(device()));
  }
  return groups;
}

KeyedJaggedTensor KeyedJaggedTensor::concat(const std::vector<KeyedJaggedTensor>& batches) {
  std::vector<Batch> parts;
  parts.reserve(batches.size());
  for (const KeyedJaggedTensor& part : batches) parts.push_back(part.to(at::kCPU).batch());
  const KeyedJaggedTensor joined(concat_batches(parts));
  return batches.empty() ? joined : joined.to(batches.front().device());
}

KeyedJaggedTensor KeyedJaggedTensor::broadcast_requests(
    const std::vector<std::string>& request_keys,
    const std::vector<int64_t>& candidate_counts) const {
  return KeyedJaggedTensor(
             shardwright::broadcast_requests(to(at::kCPU).batch(), request_keys, candidate_counts))
      .to(device());
}

KeyedTensor::Columns::Columns(std::vector<std::string> all_keys, std::vector<int64_t> all_lengths)
    : keys(std::move(all_keys)), lengths(std::move(all_lengths)) {
  if (keys.size() != lengths.size()) {
    refuse("length_per_key has length {}, but there are {}", lengths.size(),
           counted(std::ssize(keys), "key"));
  }
  for (size_t k = 0; k < keys.size(); ++k) {
    if (lengths[k] < 0) {
      refuse("key {} has length {}; it cannot be negative", in_quotes(keys[k]), lengths[k]);
    }
    if (!ranges.try_emplace(keys[k], total, lengths[k]).second) {
      refuse("key {} is listed twice", in_quotes(keys[k]));
    }
    total = saturating_add(total, lengths[k]);
  }
}

KeyedTensor::KeyedTensor(std::vector<std::string> keys, std::vector<int64_t> length_per_key,
                         at::Tensor values)
    : KeyedTensor(std::make_shared<const Columns>(std::move(keys), std::move(length_per_key)),
                  std::move(values)) {}

KeyedTensor::KeyedTensor(std::shared_ptr<const Columns> columns, at::Tensor values)
    : columns_(std::move(columns)), values_(std::move(values)) {
  if (!values_.defined() || values_.dim() != 2 || values_.size(1) != columns_->total) {
    refuse("the values have shape {}, but length_per_key needs a matrix of {}",
           c10::str(values_.sizes()), counted(columns_->total, "column"));
  }
}

at::Tensor KeyedTensor::operator[](std::string_view key) const {
  const auto found = columns_->ranges.find(key);
  if (found == columns_->ranges.end()) {
    const std::vector<std::string_view> known(keys().begin(), keys().end());
    refuse("the keyed tensor has no key {}{}", in_quotes(key), did_you_mean(key, known));
  }
  return values_.narrow(1, found->second.first, found->second.second);
}

}  // namespace shardwright
