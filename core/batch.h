// The ids of one request, laid out as TorchRec's KeyedJaggedTensor.
//
// Bags are key-major. With keys {"history", "movie"} and two samples,
//
//   history: [1, 5], []       values  = 1 5 3 4
//   movie:   [3], [4]         lengths = 2 0 1 1     (or offsets = 0 2 2 3 4)
//
// In a variable batch each key has its own number of bags, and samples may share one. If both
// samples had the history [1, 5], it could be sent, and looked up, once:
//
//   lengths = 2 1 1     stride_per_key = 1 2     inverse_indices = [[0, 0], [0, 1]]

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardwright/core/tensor_view.h"

namespace shardwright {

// Views may be strided, and are never written to. Copies share the memory.
struct Batch {
  std::vector<std::string> keys;
  TensorView values = {.type = ScalarType::kInt64};  // int32 or int64 [ids].
  std::optional<TensorView> lengths;                 // int32 or int64 [bags]. This, or:
  std::optional<TensorView> offsets;                 // int32 or int64 [bags + 1], from 0.
  std::optional<TensorView> weights;                 // fp32 [ids].

  // Bags of each key. Empty: all have the same number.
  std::vector<int64_t> stride_per_key;
  // int32 or int64 [keys, samples]: sample b of key k gets that key's bag [k][b].
  std::optional<TensorView> inverse_indices;

  // Keeps the viewed memory alive. May stay empty if the caller does that.
  std::vector<std::shared_ptr<const void>> owners;

  // Takes `elements` into `owners` and returns a view of them.
  template <typename T>
  TensorView own(std::vector<T> elements) {
    auto owner = std::make_shared<const std::vector<T>>(std::move(elements));
    owners.push_back(owner);
    return view_of(*owner);
  }
  TensorView own(const Tensor& tensor) {
    owners.push_back(tensor.memory);
    return tensor.view;
  }
};

}  // namespace shardwright
