// Typed views of memory that someone else owns. They stand in for tensors in every layer below the
// LibTorch API.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <type_traits>

#include "shardwright/core/device.h"
#include "shardwright/core/enum_names.h"

namespace shardwright {

// kOther is any type that a checkpoint may hold but Shardwright only copies.
enum class ScalarType { kUInt8, kInt32, kInt64, kFloat16, kBFloat16, kFloat32, kFloat64, kOther };
constexpr auto enum_names(ScalarType) {
  return std::array{"uint8", "int32", "int64", "fp16",
                    "bf16",  "fp32",  "fp64",  "an unsupported type"};
}

constexpr int64_t element_bytes(ScalarType type) {
  switch (type) {  // An array would be built anew in every call.
    case ScalarType::kUInt8:
      return 1;
    case ScalarType::kFloat16:
    case ScalarType::kBFloat16:
      return 2;
    case ScalarType::kInt32:
    case ScalarType::kFloat32:
      return 4;
    case ScalarType::kInt64:
    case ScalarType::kFloat64:
      return 8;
    case ScalarType::kOther:
      break;
  }
  return 0;
}

constexpr bool is_index_type(ScalarType type) {
  return type == ScalarType::kInt32 || type == ScalarType::kInt64;
}

// The types that float weights may have too.
constexpr bool is_output_type(ScalarType type) {
  return type == ScalarType::kFloat32 || type == ScalarType::kFloat16 ||
         type == ScalarType::kBFloat16;
}

template <typename T>
inline constexpr ScalarType kScalarTypeOf = ScalarType::kOther;
template <>
inline constexpr ScalarType kScalarTypeOf<uint8_t> = ScalarType::kUInt8;
template <>
inline constexpr ScalarType kScalarTypeOf<int32_t> = ScalarType::kInt32;
template <>
inline constexpr ScalarType kScalarTypeOf<int64_t> = ScalarType::kInt64;
template <>
inline constexpr ScalarType kScalarTypeOf<float> = ScalarType::kFloat32;

// A vector or a matrix. A vector of n has sizes {n, 1}, so that code for rows serves both.
template <typename Byte>
struct BasicTensorView {
  Byte* data = nullptr;
  ScalarType type = ScalarType::kFloat32;
  int dims = 1;
  std::array<int64_t, 2> sizes = {0, 1};
  std::array<int64_t, 2> strides = {1, 1};  // In elements.
  DeviceId device;

  // Contiguous host memory.
  static BasicTensorView vector(Byte* data, ScalarType type, int64_t size) {
    return {data, type, 1, {size, 1}, {1, 1}};
  }
  static BasicTensorView matrix(Byte* data, ScalarType type, int64_t rows, int64_t columns) {
    return {data, type, 2, {rows, columns}, {columns, 1}};
  }

  int64_t rows() const { return sizes[0]; }
  int64_t columns() const { return sizes[1]; }
  int64_t size() const { return rows() * columns(); }
  int64_t size_bytes() const { return size() * element_bytes(type); }
  std::span<const int64_t> shape() const { return std::span(sizes).first(dims); }

  bool rows_are_contiguous() const { return columns() <= 1 || strides[1] == 1; }
  bool is_contiguous() const {
    return size() == 0 || (rows_are_contiguous() && (rows() == 1 || strides[0] == columns()));
  }

  Byte* at(int64_t row, int64_t column = 0) const {
    return data + (row * strides[0] + column * strides[1]) * element_bytes(type);
  }
  template <typename T>
  auto* as() const {
    return reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const T, T>*>(data);
  }

  BasicTensorView slice_rows(int64_t begin, int64_t count) const {
    return {at(begin), type, dims, {count, columns()}, strides, device};
  }
  BasicTensorView slice_columns(int64_t begin, int64_t count) const {
    return {at(0, begin), type, dims, {rows(), count}, strides, device};
  }
  // One row of a matrix, as a vector.
  BasicTensorView row(int64_t index) const {
    return {at(index), type, 1, {columns(), 1}, {strides[1], 1}, device};
  }

  // NOLINTNEXTLINE(google-explicit-constructor): adding const is implicit, as for a pointer.
  operator BasicTensorView<const std::byte>() const
    requires(!std::is_const_v<Byte>)
  {
    return {data, type, dims, sizes, strides, device};
  }
};

using TensorView = BasicTensorView<const std::byte>;
using MutableTensorView = BasicTensorView<std::byte>;

// Views a std::vector, array or span.
template <typename Range>
TensorView view_of(const Range& values) {
  constexpr ScalarType kType = kScalarTypeOf<std::remove_cvref_t<decltype(*values.data())>>;
  static_assert(kType != ScalarType::kOther);
  return TensorView::vector(reinterpret_cast<const std::byte*>(values.data()), kType,
                            static_cast<int64_t>(values.size()));
}

// A view that keeps its memory alive. Copies share it.
struct Tensor {
  MutableTensorView view;
  Memory memory;

  // Contiguous, uninitialized host memory.
  static Tensor vector(ScalarType type, int64_t size);
  static Tensor matrix(ScalarType type, int64_t rows, int64_t columns);
};

// Whether two elements could be the same memory, as in an expanded tensor.
bool overlaps_itself(const TensorView& view);

// The rest needs host memory.

// An element of an int32 or int64 view.
inline int64_t index_at(const TensorView& view, int64_t row, int64_t column = 0) {
  const std::byte* element = view.at(row, column);
  return view.type == ScalarType::kInt64 ? *reinterpret_cast<const int64_t*>(element)
                                         : *reinterpret_cast<const int32_t*>(element);
}

// An element of an fp32, fp16 or bf16 view.
float float_at(const TensorView& view, int64_t row, int64_t column = 0);

// Copies between views of the same type and sizes, with any strides. They must not overlap.
void copy_elements(const TensorView& from, const MutableTensorView& to);

Tensor contiguous_copy(const TensorView& view);

// "fp32 [3, 16]".
std::string describe_tensor(ScalarType type, std::span<const int64_t> shape);
inline std::string describe_tensor(const TensorView& view) {
  return describe_tensor(view.type, view.shape());
}

}  // namespace shardwright
