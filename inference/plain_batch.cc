#include "shardwright/inference/plain_batch.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

DenseTensor input_named(std::span<const DenseTensor> inputs, std::string_view name) {
  if (const DenseTensor* tensor = find_tensor(inputs, name)) return *tensor;
  refuse("{} has a lookup of {}, which is not one of its inputs", kPackageManifestFile,
         in_quotes(name));
}

TensorView as_indices(const DenseTensor& tensor) {
  if (!is_index_type(tensor.type())) {
    refuse("input {} is {}, but must be int32 or int64", in_quotes(tensor.name), tensor.describe());
  }
  return TensorView::vector(tensor.data, tensor.type(),
                            tensor.size_bytes / element_bytes(tensor.type()));
}

// Where each bag starts, and where the last ends.
std::vector<int64_t> bag_offsets(const PackagedLookup& lookup, const DenseTensor& ids,
                                 std::span<const DenseTensor> inputs) {
  const int64_t count = as_indices(ids).rows();
  std::vector<int64_t> offsets;
  if (!lookup.offsets) {
    for (int64_t bag = 0; bag <= ids.rows(); ++bag) offsets.push_back(bag * ids.shape.at(1));
    return offsets;
  }
  const TensorView given = as_indices(input_named(inputs, *lookup.offsets));
  for (int64_t i = 0; i < given.rows(); ++i) offsets.push_back(index_at(given, i));
  if (!lookup.include_last_offset) offsets.push_back(count);
  if (offsets.empty() || offsets.front() != 0 || offsets.back() != count ||
      !std::ranges::is_sorted(offsets)) {
    refuse("input {} must rise from 0 to the {} of {}", in_quotes(*lookup.offsets),
           counted(count, "id"), in_quotes(ids.name));
  }
  return offsets;
}

}  // namespace

Batch make_plain_batch(const PackagedLookup& lookup, const TableConfig& table,
                       std::span<const DenseTensor> inputs) {
  const DenseTensor ids = input_named(inputs, lookup.input.value());
  Batch batch{.keys = {table.feature_names.front()}, .values = as_indices(ids)};
  if (table.pooling == Pooling::kNone) {
    batch.lengths = batch.own(std::vector{batch.values.rows()});
    return batch;
  }
  std::vector<int64_t> offsets = bag_offsets(lookup, ids, inputs);
  std::vector<double> weights;
  if (lookup.per_sample_weights) {
    const DenseTensor given = input_named(inputs, *lookup.per_sample_weights);
    if (given.shape != ids.shape) {
      refuse("input {} is {}, but must have the shape of {}", in_quotes(given.name),
             given.describe(), in_quotes(ids.name));
    }
    weights = given.values();
  }

  if (lookup.padding_idx) {  // It does not count in a mean either.
    std::vector<int64_t> kept;
    int64_t i = 0;
    for (int64_t& end : offsets) {
      for (; i < end; ++i) {
        if (index_at(batch.values, i) == *lookup.padding_idx) continue;
        if (!weights.empty()) weights[kept.size()] = weights[i];
        kept.push_back(index_at(batch.values, i));
      }
      end = std::ssize(kept);
    }
    batch.values = batch.own(std::move(kept));
  }
  batch.offsets = batch.own(std::move(offsets));
  if (lookup.per_sample_weights) {
    batch.weights =
        batch.own(std::vector<float>(weights.begin(), weights.begin() + batch.values.rows()));
  }
  return batch;
}

}  // namespace shardwright
