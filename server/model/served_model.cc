#include "shardwright/server/model/served_model.h"

#include <algorithm>

#include "shardwright/server/model/batching.h"

namespace shardwright::server {

ServedModel::ServedModel(Model tables, ScalarType output_type, std::optional<DenseModel> dense)
    : tables_(std::move(tables)),
      dense_(std::move(dense)),
      signature_(tables_, output_type, dense_ ? &dense_->manifest() : nullptr) {}

std::vector<OutputSpec> ServedModel::lookups() const {
  if (dense_) return dense_->outputs_of(tables_);
  OutputSpec apart;  // So that each is contiguous.
  for (const ModelOutput& output : list_outputs(tables_))
    apart.groups.push_back({output.full_name, {output.full_name}});
  return {apart};
}

ServedModel::Results ServedModel::forward(const ModelInputs& inputs, const LookUp& look_up) const {
  if (dense_) return dense_->forward(inputs, tables_, look_up);
  Results results;
  const auto add = [&](const Tensor& tensor) {
    results.push_back(DenseTensor::of(signature_.outputs()[results.size()].name, tensor));
  };
  for (const OutputTensor& matrix : look_up(0, *inputs.features).matrices) {
    add(matrix.values);
    if (matrix.lengths) add(*matrix.lengths);
  }
  return results;
}

int64_t ServedModel::count_batched_samples(const ModelInputs& inputs) const {
  return is_batched_ ? count_samples(inputs) : 0;
}

std::vector<ServedModel::Results> ServedModel::forward_batched(std::span<const ModelInputs> parts,
                                                               const LookUp& look_up) const {
  std::vector<int64_t> samples(parts.size());
  std::ranges::transform(parts, samples.begin(), count_samples);
  return split_outputs(forward(concat_inputs(parts), look_up), samples, !dense_);
}

void ServedModel::warm_up(const LookUp& look_up, bool is_as_packaged) const {
  if (!dense_) {
    const std::vector<std::string>& keys = signature_.keys();
    Batch batch{keys};
    batch.values = batch.own(std::vector<int64_t>(keys.size(), 0));
    batch.lengths = batch.own(std::vector<int64_t>(keys.size(), 1));
    batch.weights = batch.own(std::vector<float>(keys.size(), 1));
    forward({batch}, look_up);
    return;
  }
  const Results results = forward(dense_->example_inputs(), look_up);
  if (is_as_packaged) dense_->compare(results, dense_->example_outputs());
}

std::optional<std::string> ServedModel::enable_batching(const LookUp& look_up) {
  if (dense_) {
    if (std::ranges::any_of(dense_->manifest().lookups, [](const PackagedLookup& lookup) {
          return lookup.offsets.has_value();
        })) {
      return "an EmbeddingBag takes offsets";
    }
    const ModelInputs& example = dense_->example_inputs();
    if (count_samples(example) == 0)
      return "the example's inputs do not all have a row for each sample";
    const Results alone = forward(example, look_up);
    // The blank sample changes a mean over the batch, the second copy a sum, and the scaled ones
    // a maximum or a minimum.
    std::vector<ModelInputs> parts = {blank_sample(example), example, example};
    for (const float factor : {100.0F, -100.0F}) {
      try {
        const ModelInputs scaled = scale_floats(example, factor);
        forward(scaled, look_up);
        parts.push_back(scaled);
      } catch (const Error& error) {  // The model may refuse such values.
        if (error.kind() != ErrorKind::kInvalidInput) throw;
      }
    }
    try {
      const std::vector<Results> together = forward_batched(parts, look_up);
      for (const Results& copy : std::span(together).subspan(1, 2)) dense_->compare(copy, alone);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kUnavailable) throw;
      return error.kind() == ErrorKind::kInternal
                 ? "a sample's outputs depend on the others in its batch"
                 : error.what();
    }
  }
  is_batched_ = true;
  return std::nullopt;
}

}  // namespace shardwright::server
