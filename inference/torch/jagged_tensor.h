// TorchRec's jagged and keyed tensors. All three are cheap handles that never change, so threads
// may share them.

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwright/core/batch.h"

namespace shardwright {

// Bags of different lengths: of ids, or of the rows that an EmbeddingCollection gives for them.
class JaggedTensor {
 public:
  JaggedTensor(at::Tensor values, at::Tensor lengths, at::Tensor weights = {})
      : values_(std::move(values)), lengths_(std::move(lengths)), weights_(std::move(weights)) {}

  const at::Tensor& values() const { return values_; }
  const at::Tensor& lengths() const { return lengths_; }
  const at::Tensor& weights() const { return weights_; }  // Undefined if there are none.
  at::Tensor offsets() const;                             // int64, computed on each call.

 private:
  at::Tensor values_;
  at::Tensor lengths_;
  at::Tensor weights_;
};

// For keys that have different numbers of bags. core/batch.h has an example.
struct VariableBatch {
  std::vector<int64_t> stride_per_key;  // The bags of each key.
  at::Tensor inverse_indices;           // [keys, samples]: sample b of key k gets bag [k][b].
};

// The ids of one batch, key-major. It shares the memory of the tensors that it is made from, which
// may be strided, and must not be resized while it lives. That their types, sizes and contents
// agree is checked when it is looked up or taken apart.
class KeyedJaggedTensor {
 public:
  // From make_batch() or read_batch(), say.
  explicit KeyedJaggedTensor(Batch batch)
      : batch_(std::make_shared<const Batch>(std::move(batch))) {}

  // Ids, lengths and offsets are int32 or int64. Weights are fp32, one for each id.
  static KeyedJaggedTensor from_lengths_sync(std::vector<std::string> keys,
                                             const at::Tensor& values, const at::Tensor& lengths,
                                             const at::Tensor& weights = {},
                                             VariableBatch variable = {});
  static KeyedJaggedTensor from_offsets_sync(std::vector<std::string> keys,
                                             const at::Tensor& values, const at::Tensor& offsets,
                                             const at::Tensor& weights = {},
                                             VariableBatch variable = {});

  const Batch& batch() const { return *batch_; }
  const std::vector<std::string>& keys() const { return batch_->keys; }
  at::Tensor values() const;
  at::Tensor lengths() const;
  at::Tensor offsets() const;
  at::Tensor weights() const;          // Undefined if there are none.
  at::Tensor inverse_indices() const;  // Likewise.

  at::Device device() const;  // That of the ids.
  // Copies the tensors that lie elsewhere.
  KeyedJaggedTensor to(at::Device device) const;

  int64_t stride() const;                       // Samples.
  std::vector<int64_t> stride_per_key() const;  // Bags.
  std::vector<int64_t> length_per_key() const;  // Ids.

  // On a GPU, length_per_key() and all that follows fetch the batch, and so wait for the stream.

  // The key's own bags: inverse indices are not applied.
  JaggedTensor operator[](std::string_view key) const;

  // core/batch_ops.h gives the rules of these four.
  KeyedJaggedTensor permute(const std::vector<size_t>& indices) const;
  std::vector<KeyedJaggedTensor> split(const std::vector<size_t>& key_counts) const;
  static KeyedJaggedTensor concat(const std::vector<KeyedJaggedTensor>& batches);
  // Each of `request_keys` has a bag per request, and every other key a bag per candidate.
  KeyedJaggedTensor broadcast_requests(const std::vector<std::string>& request_keys,
                                       const std::vector<int64_t>& candidate_counts) const;

 private:
  std::shared_ptr<const Batch> batch_;
};

// A matrix whose ranges of columns have names.
class KeyedTensor {
 public:
  KeyedTensor(std::vector<std::string> keys, std::vector<int64_t> length_per_key,
              at::Tensor values);

  // Another matrix under the same keys, which are shared and not copied.
  KeyedTensor with_values(at::Tensor values) const { return {columns_, std::move(values)}; }

  const std::vector<std::string>& keys() const { return columns_->keys; }
  const std::vector<int64_t>& length_per_key() const { return columns_->lengths; }
  const at::Tensor& values() const { return values_; }

  // A view of the key's columns.
  at::Tensor operator[](std::string_view key) const;

 private:
  struct Columns {
    Columns(std::vector<std::string> all_keys, std::vector<int64_t> all_lengths);

    std::vector<std::string> keys;
    std::vector<int64_t> lengths;
    std::map<std::string, std::pair<int64_t, int64_t>, std::less<>> ranges;  // First, and count.
    int64_t total = 0;
  };

  KeyedTensor(std::shared_ptr<const Columns> columns, at::Tensor values);

  std::shared_ptr<const Columns> columns_;
  at::Tensor values_;
};

}  // namespace shardwright
