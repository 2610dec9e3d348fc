// DLPack tensors as views, and back. Nothing here copies elements.

#pragma once

#include <nanobind/ndarray.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardwright/core/batch.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright::python {

nanobind::dlpack::dtype dlpack_type(ScalarType type);
ScalarType scalar_type(nanobind::dlpack::dtype dtype);

// Of any type and strides, so that nanobind never converts one.
using Array = nanobind::ndarray<nanobind::ro>;

// Valid while `array` lives. Refuses all but a vector or a matrix, calling it `name`.
TensorView view_of_array(const Array& array, std::string_view name);

// A DLPack capsule that keeps the tensor's memory alive.
nanobind::object to_capsule(const Tensor& tensor);

// The arguments of _native.Batch.
struct BatchArrays {
  std::vector<std::string> keys;
  Array values;
  std::optional<Array> lengths;
  std::optional<Array> offsets;
  std::optional<Array> weights;
  std::vector<int64_t> stride_per_key;
  std::optional<Array> inverse_indices;
};

// The batch keeps the arrays alive.
Batch to_batch(BatchArrays arrays);

}  // namespace shardwright::python
