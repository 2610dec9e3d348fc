// Checks that the parts of a batch agree, and finds each key's bags and ids.

#pragma once

#include <cstdint>
#include <vector>

#include "shardwright/core/batch.h"

namespace shardwright {

// The length of each bag, whether the batch states lengths or offsets.
class BagLengths {
 public:
  explicit BagLengths(const Batch& batch)
      : view_(batch.lengths ? *batch.lengths : *batch.offsets), are_offsets_(!batch.lengths) {}
  explicit BagLengths(const TensorView& offsets) : view_(offsets), are_offsets_(true) {}

  // Calls body(length_of), where length_of(bag) is compiled for this batch's form. For hot loops.
  template <typename Body>
  auto visit(const Body& body) const {
    return view_.type == ScalarType::kInt64 ? visit_as<int64_t>(body) : visit_as<int32_t>(body);
  }

  int64_t operator[](int64_t bag) const;

  // The ids in bags [begin, end).
  int64_t sum(int64_t begin, int64_t end) const;

 private:
  template <typename Index, typename Body>
  auto visit_as(const Body& body) const {
    const Index* data = view_.as<Index>();
    const int64_t step = view_.strides[0];
    if (!are_offsets_) return body([=](int64_t bag) -> int64_t { return data[bag * step]; });
    return body([=](int64_t bag) {  // Unsigned, so that unchecked offsets wrap and do not overflow.
      return static_cast<int64_t>(static_cast<uint64_t>(data[(bag + 1) * step]) -
                                  static_cast<uint64_t>(data[bag * step]));
    });
  }

  TensorView view_;
  bool are_offsets_;
};

inline int64_t BagLengths::operator[](int64_t bag) const {
  return visit([bag](const auto& length_of) { return length_of(bag); });
}

struct KeyRange {
  int64_t first_bag = 0;
  int64_t bags = 0;
  int64_t first_id = 0;
  int64_t ids = 0;
  int64_t longest_bag = 0;
  bool is_indexed = false;  // Its inverse indices are other than "sample b gets bag b".
};

struct BatchShape {
  std::vector<KeyRange> keys;
  // -1 if the keys have different numbers of bags and there are no inverse indices.
  int64_t samples = 0;
};

// Throws unless the batch is in host memory, and its types, sizes, lengths, offsets and inverse
// indices are all sound. It does not look at ids, or at the keys' names. Reuses the memory of
// `shape`.
void measure_batch(const Batch& batch, BatchShape& shape);
BatchShape measure_batch(const Batch& batch);

// As much of that as types and sizes tell, for a batch on any device. It leaves the keys' ids and
// longest bags 0, and takes every key for indexed if there are inverse indices.
void outline_batch(const Batch& batch, BatchShape& shape);

// Throws if `shape` has no number of samples.
void require_samples(const Batch& batch, const BatchShape& shape);

// Which of its key's bags a sample gets.
inline int64_t bag_of_sample(const Batch& batch, size_t key, int64_t sample) {
  if (!batch.inverse_indices) return sample;
  return index_at(*batch.inverse_indices, static_cast<int64_t>(key), sample);
}

}  // namespace shardwright
