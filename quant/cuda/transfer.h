// Copies of tensors, with any strides, between the host and a GPU or within one.

#pragma once

#include <cstdint>
#include <vector>

#include "shardwright/core/tensor_view.h"
#include "shardwright/quant/cuda/gpu.h"

namespace shardwright::cuda {

// Each view is on the host or on the stream's GPU. It waits only if `to` is on the host.
void copy_tensor(const TensorView& from, const MutableTensorView& to, Stream& stream);

// A contiguous copy of a view that is on the host or on the stream's GPU.
Tensor copy_to_host(const TensorView& view, Stream& stream);
// Its memory is the stream's.
Tensor copy_to_gpu(const TensorView& view, Stream& stream);

template <typename T>
std::vector<T> download(const T* values, int64_t count, Stream& stream) {
  std::vector<T> copy(count);
  stream.download(reinterpret_cast<std::byte*>(copy.data()),
                  reinterpret_cast<const std::byte*>(values), count * int64_t{sizeof(T)});
  return copy;
}

// Contiguous and uninitialized, in the stream's memory.
Tensor allocate_matrix(ScalarType type, int64_t rows, int64_t columns, Stream& stream);

// As copy_elements(), but either view may be on a GPU, where no work may be pending on it. It waits
// for a stream of its own, so that no request queues behind a load.
void copy_anywhere(const TensorView& from, const MutableTensorView& to);

}  // namespace shardwright::cuda
