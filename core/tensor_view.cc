#include "shardwright/core/tensor_view.h"

#include <cstdlib>
#include <cstring>

#include <fmt/ranges.h>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/half.h"

namespace shardwright {

Tensor Tensor::vector(ScalarType type, int64_t size) {
  Tensor tensor = matrix(type, size, 1);
  tensor.view.dims = 1;
  return tensor;
}

Tensor Tensor::matrix(ScalarType type, int64_t rows, int64_t columns) {
  Memory memory =
      host_device().allocate(saturating_mul(saturating_mul(rows, columns), element_bytes(type)));
  return {MutableTensorView::matrix(memory.get(), type, rows, columns), std::move(memory)};
}

bool overlaps_itself(const TensorView& view) {
  int64_t reach = 1;
  const size_t inner = std::abs(view.strides[0]) < std::abs(view.strides[1]) ? 0 : 1;
  for (const size_t dim : {inner, 1 - inner}) {
    if (view.sizes[dim] <= 1) continue;
    if (std::abs(view.strides[dim]) < reach) return view.size() > 0;
    reach += (view.sizes[dim] - 1) * std::abs(view.strides[dim]);
  }
  return false;
}

float float_at(const TensorView& view, int64_t row, int64_t column) {
  const std::byte* element = view.at(row, column);
  if (view.type == ScalarType::kFloat32) return *reinterpret_cast<const float*>(element);
  const uint16_t half = *reinterpret_cast<const uint16_t*>(element);
  return view.type == ScalarType::kFloat16 ? fp16_to_float(half) : bf16_to_float(half);
}

void copy_elements(const TensorView& from, const MutableTensorView& to) {
  if (from.size() == 0) return;
  if (from.is_contiguous() && to.is_contiguous()) {
    std::memcpy(to.data, from.data, from.size_bytes());
    return;
  }
  const int64_t run = from.rows_are_contiguous() && to.rows_are_contiguous() ? from.columns() : 1;
  for (int64_t row = 0; row < from.rows(); ++row) {
    for (int64_t column = 0; column < from.columns(); column += run) {
      std::memcpy(to.at(row, column), from.at(row, column), run * element_bytes(from.type));
    }
  }
}

Tensor contiguous_copy(const TensorView& view) {
  Tensor copy = Tensor::matrix(view.type, view.rows(), view.columns());
  copy.view.dims = view.dims;
  copy_elements(view, copy.view);
  return copy;
}

std::string describe_tensor(ScalarType type, std::span<const int64_t> shape) {
  return fmt::format("{} [{}]", type, fmt::join(shape, ", "));
}

}  // namespace shardwright
