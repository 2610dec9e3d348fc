#include "shardwright/core/batch_shape.h"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/error.h"

namespace shardwright {
namespace {

void require_tensor(std::string_view name, const TensorView& view, int dims, bool holds_indices) {
  const bool right_type =
      holds_indices ? is_index_type(view.type) : view.type == ScalarType::kFloat32;
  if (!right_type || view.dims != dims) {
    refuse("the batch's {} is {}, but must be {} {}", name, describe_tensor(view),
           holds_indices ? "an int32 or int64" : "an fp32", dims == 1 ? "vector" : "matrix");
  }
}

void require_host(std::string_view name, const std::optional<TensorView>& view) {
  if (!view || view->device.type == DeviceType::kCpu) return;
  refuse("the batch's {} is on {}, but must be on the cpu", name, view->device.type);
}

// Returns the number of bags.
int64_t check_tensors(const Batch& batch) {
  require_tensor("values", batch.values, 1, true);
  if (batch.lengths) require_tensor("lengths", *batch.lengths, 1, true);
  if (batch.offsets) require_tensor("offsets", *batch.offsets, 1, true);
  if (batch.weights) require_tensor("weights", *batch.weights, 1, false);
  if (batch.inverse_indices) require_tensor("inverse_indices", *batch.inverse_indices, 2, true);

  if (!batch.lengths && !batch.offsets) refuse("the batch has neither lengths nor offsets");
  if (batch.offsets && batch.offsets->rows() == 0) {
    refuse("the batch's offsets is empty, but must have one entry more than there are bags");
  }
  if (batch.lengths && batch.offsets && batch.offsets->rows() != batch.lengths->rows() + 1) {
    refuse("the batch has {} and {}; there must be one offset more",
           counted(batch.lengths->rows(), "length"), counted(batch.offsets->rows(), "offset"));
  }
  if (batch.weights && batch.weights->rows() != batch.values.rows()) {
    refuse("the batch has {} for {}; it needs one for each",
           counted(batch.weights->rows(), "weight"), counted(batch.values.rows(), "id"));
  }
  return batch.lengths ? batch.lengths->rows() : batch.offsets->rows() - 1;
}

void count_bags(const Batch& batch, int64_t bags, BatchShape& shape) {
  const int64_t keys = std::ssize(batch.keys);
  const bool even = batch.stride_per_key.empty();
  if (even && (keys == 0 ? bags != 0 : bags % keys != 0)) {
    refuse("the batch has {} for {}; without stride_per_key, every key needs the same number",
           counted(bags, "bag"), counted(keys, "key"));
  }
  if (!even && std::ssize(batch.stride_per_key) != keys) {
    refuse("the batch's stride_per_key has length {}, but there are {}",
           batch.stride_per_key.size(), counted(keys, "key"));
  }
  const int64_t share = keys == 0 ? 0 : bags / keys;
  shape.keys.resize(keys);
  shape.samples = share;
  int64_t first = 0;
  for (int64_t k = 0; k < keys; ++k) {
    const int64_t count = even ? share : batch.stride_per_key[k];
    if (count < 0 || count > bags - first || (k == keys - 1 && count != bags - first)) {
      refuse(
          "key {}: stride_per_key gives it {}, but the keys before it leave {} of the batch's {}",
          in_quotes(batch.keys[k]), counted(count, "bag"), bags - first, bags);
    }
    shape.keys[k] = {.first_bag = first, .bags = count};
    if (count != share) shape.samples = -1;
    first += count;
  }
}

[[noreturn]] void refuse_lengths(const Batch& batch, size_t key, const KeyRange& range) {
  const BagLengths lengths(batch);
  int64_t ids = range.first_id;
  for (int64_t bag = 0; bag < range.bags; ++bag) {
    const int64_t length = lengths[range.first_bag + bag];
    if (length < 0) {
      refuse("key {}: bag {} has length {}; {}", in_quotes(batch.keys[key]), bag, length,
             batch.lengths ? "lengths cannot be negative" : "offsets cannot decrease");
    }
    ids = saturating_add(ids, length);
  }
  refuse("key {}: its bags end at id {}, but the batch's values holds {}",
         in_quotes(batch.keys[key]), ids, counted(batch.values.rows(), "id"));
}

// Most keys do, and comparing the lengths with themselves, one along, is far quicker than adding
// them up. It may say no wrongly.
bool has_equal_lengths(const Batch& batch, const KeyRange& range) {
  if (!batch.lengths || !batch.lengths->is_contiguous()) return false;
  const TensorView rest = batch.lengths->slice_rows(range.first_bag + 1, range.bags - 1);
  return std::memcmp(batch.lengths->at(range.first_bag), rest.data, rest.size_bytes()) == 0;
}

void count_ids(const Batch& batch, BatchShape& shape) {
  const int64_t total = batch.values.rows();
  int64_t first = 0;
  BagLengths(batch).visit([&](const auto& length_of) {
    for (size_t k = 0; k < shape.keys.size(); ++k) {
      KeyRange& range = shape.keys[k];
      range.first_id = first;
      uint64_t sum = 0;
      uint64_t longest = 0;  // A negative length shows as a huge one.
      if (range.bags >= 16 && has_equal_lengths(batch, range) && length_of(range.first_bag) >= 0) {
        longest = length_of(range.first_bag);
        sum = saturating_mul(length_of(range.first_bag), range.bags);
      } else {
        for (int64_t bag = range.first_bag; bag < range.first_bag + range.bags; ++bag) {
          const auto length = static_cast<uint64_t>(length_of(bag));
          sum += length;
          longest = std::max(longest, length);
        }
      }
      if (std::max(sum, longest) > static_cast<uint64_t>(total - first)) {
        refuse_lengths(batch, k, range);
      }
      range.ids = static_cast<int64_t>(sum);
      range.longest_bag = static_cast<int64_t>(longest);
      first += range.ids;
    }
  });
  if (first != total) {
    refuse("the batch's bags hold {}, but its values holds {}", counted(first, "id"), total);
  }
}

void check_offsets_match_lengths(const TensorView& offsets, const TensorView& lengths) {
  int64_t end = 0;
  for (int64_t bag = 0; bag < lengths.rows(); ++bag) {
    end += index_at(lengths, bag);
    if (index_at(offsets, bag + 1) == end) continue;
    refuse("the batch's offsets[{}] is {}, but its lengths add up to {} there", bag + 1,
           index_at(offsets, bag + 1), end);
  }
}

void count_samples(const Batch& batch, BatchShape& shape) {
  const TensorView& inverse = *batch.inverse_indices;
  if (inverse.rows() != std::ssize(batch.keys)) {
    refuse("the batch's inverse_indices is {}, but needs a row for each of {}",
           describe_tensor(inverse), counted(std::ssize(batch.keys), "key"));
  }
  shape.samples = inverse.columns();
  for (KeyRange& range : shape.keys) range.is_indexed = true;
}

void check_inverse_indices(const Batch& batch, BatchShape& shape) {
  const TensorView& inverse = *batch.inverse_indices;
  for (size_t k = 0; k < shape.keys.size(); ++k) {
    KeyRange& range = shape.keys[k];
    bool identity = range.bags == shape.samples;
    for (int64_t sample = 0; sample < shape.samples; ++sample) {
      const int64_t bag = index_at(inverse, static_cast<int64_t>(k), sample);
      if (bag < 0 || bag >= range.bags) {
        refuse("key {}: inverse_indices gives sample {} bag {}, but the key has {}",
               in_quotes(batch.keys[k]), sample, bag, counted(range.bags, "bag"));
      }
      identity &= bag == sample;
    }
    range.is_indexed = !identity;
  }
}

}  // namespace

int64_t BagLengths::sum(int64_t begin, int64_t end) const {
  if (are_offsets_) return index_at(view_, end) - index_at(view_, begin);
  return visit([=](const auto& length_of) {
    int64_t ids = 0;
    for (int64_t bag = begin; bag < end; ++bag) ids += length_of(bag);
    return ids;
  });
}

void outline_batch(const Batch& batch, BatchShape& shape) {
  count_bags(batch, check_tensors(batch), shape);
  if (batch.inverse_indices) count_samples(batch, shape);
}

void measure_batch(const Batch& batch, BatchShape& shape) {
  outline_batch(batch, shape);
  require_host("values", batch.values);
  require_host("lengths", batch.lengths);
  require_host("offsets", batch.offsets);
  require_host("weights", batch.weights);
  require_host("inverse_indices", batch.inverse_indices);
  if (batch.offsets && index_at(*batch.offsets, 0) != 0) {
    refuse("the batch's offsets start at {}, but must start at 0", index_at(*batch.offsets, 0));
  }
  count_ids(batch, shape);
  if (batch.lengths && batch.offsets) check_offsets_match_lengths(*batch.offsets, *batch.lengths);
  if (batch.inverse_indices) check_inverse_indices(batch, shape);
}

BatchShape measure_batch(const Batch& batch) {
  BatchShape shape;
  measure_batch(batch, shape);
  return shape;
}

void require_samples(const Batch& batch, const BatchShape& shape) {
  if (shape.samples >= 0) return;
  size_t k = 1;
  while (shape.keys[k].bags == shape.keys[0].bags) ++k;
  refuse("key {} has {} and key {} has {}, so the batch needs inverse_indices",
         in_quotes(batch.keys[0]), counted(shape.keys[0].bags, "bag"), in_quotes(batch.keys[k]),
         shape.keys[k].bags);
}

}  // namespace shardwright
