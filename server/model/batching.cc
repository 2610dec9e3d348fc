#include "shardwright/server/model/batching.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "shardwright/core/batch_ops.h"
#include "shardwright/core/batch_shape.h"
#include "shardwright/core/error.h"

namespace shardwright::server {
namespace {

// Gives it memory for that many rows of the same width, and returns that.
std::byte* resize_rows(DenseTensor& tensor, int64_t rows) {
  tensor.size_bytes = rows * tensor.row_bytes();
  tensor.shape[0] = rows;
  const Memory memory = host_device().allocate(tensor.size_bytes);
  tensor.data = memory.get();
  tensor.owner = memory;
  return memory.get();
}

DenseTensor slice_rows(DenseTensor tensor, int64_t begin, int64_t count) {
  tensor.data += begin * tensor.row_bytes();
  tensor.size_bytes = count * tensor.row_bytes();
  tensor.shape[0] = count;
  return tensor;
}

}  // namespace

int64_t count_samples(const ModelInputs& inputs) {
  std::set<int64_t> sizes;
  if (const std::optional<Batch>& batch = inputs.features) {
    if (batch->inverse_indices) return 0;
    sizes.insert(measure_batch(*batch).samples);
  }
  for (const DenseTensor& tensor : inputs.tensors)
    sizes.insert(tensor.shape.empty() ? 0 : tensor.shape[0]);
  return sizes.size() == 1 ? std::max<int64_t>(*sizes.begin(), 0) : 0;
}

ModelInputs concat_inputs(std::span<const ModelInputs> parts) {
  ModelInputs whole{.tensors = parts.front().tensors};
  std::vector<Batch> batches;
  for (const ModelInputs& part : parts) {
    const auto is_alike = [](const DenseTensor& a, const DenseTensor& b) {
      return a.name == b.name && a.dtype == b.dtype &&
             std::ranges::equal(std::span(a.shape).subspan(1), std::span(b.shape).subspan(1));
    };
    if (!std::ranges::equal(part.tensors, whole.tensors, is_alike))
      refuse("the inputs differ in shape");
    if (part.features) batches.push_back(*part.features);
  }
  if (!batches.empty()) whole.features = concat_batches(batches);
  for (size_t t = 0; t < whole.tensors.size(); ++t) {
    int64_t rows = 0;
    for (const ModelInputs& part : parts) rows += part.tensors[t].rows();
    std::byte* next = resize_rows(whole.tensors[t], rows);
    for (const ModelInputs& part : parts)
      next = std::ranges::copy(part.tensors[t].bytes(), next).out;
  }
  return whole;
}

std::vector<std::vector<DenseTensor>> split_outputs(std::span<const DenseTensor> outputs,
                                                    std::span<const int64_t> samples,
                                                    bool has_sequences) {
  const int64_t all_samples = std::reduce(samples.begin(), samples.end());
  std::vector<std::vector<DenseTensor>> parts(samples.size());
  for (size_t o = 0; o < outputs.size(); ++o) {
    const DenseTensor& output = outputs[o];
    // Of the lookups' outputs, only lengths are integers.
    const bool is_sequence =
        has_sequences && o + 1 < outputs.size() && outputs[o + 1].type() == ScalarType::kInt64;
    if (!is_sequence && (output.shape.empty() || output.shape[0] != all_samples)) {
      refuse("output {} has no row for each sample", in_quotes(output.name));
    }
    const auto* lengths =
        is_sequence ? reinterpret_cast<const int64_t*>(outputs[o + 1].data) : nullptr;
    int64_t begin = 0;
    for (size_t p = 0; p < samples.size(); ++p) {
      const int64_t rows = is_sequence ? std::reduce(lengths, lengths + samples[p]) : samples[p];
      if (is_sequence) lengths += samples[p];
      parts[p].push_back(slice_rows(output, begin, rows));
      begin += rows;
    }
  }
  return parts;
}

ModelInputs blank_sample(const ModelInputs& like) {
  ModelInputs blank{.tensors = like.tensors};
  for (DenseTensor& tensor : blank.tensors) {
    std::byte* const data = resize_rows(tensor, 1);
    std::fill_n(data, tensor.size_bytes, std::byte{0});
  }
  if (!like.features) return blank;
  Batch& batch = blank.features.emplace(like.features->keys);
  batch.lengths = batch.own(std::vector<int64_t>(batch.keys.size()));
  if (like.features->weights) batch.weights = batch.own(std::vector<float>());
  return blank;
}

ModelInputs scale_floats(ModelInputs inputs, float factor) {
  for (DenseTensor& tensor : inputs.tensors) {
    if (tensor.type() != ScalarType::kFloat32) continue;
    const std::vector<double> values = tensor.values();
    std::ranges::transform(values, reinterpret_cast<float*>(resize_rows(tensor, tensor.rows())),
                           [&](double value) { return static_cast<float>(value) * factor; });
  }
  return inputs;
}

}  // namespace shardwright::server
