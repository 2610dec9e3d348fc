#include "shardwright/python/native/arrays.h"

#include <array>
#include <memory>
#include <utility>

#include "shardwright/core/error.h"

namespace shardwright::python {
namespace {

namespace nb = nanobind;
using Code = nb::dlpack::dtype_code;

DeviceId device_of(const Array& array, std::string_view name) {
  const int type = array.device_type();
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return {};
  if (type == nb::device::cuda::value) return {DeviceType::kCuda, array.device_id()};
  refuse("{} is on a device of DLPack type {}, but must be on cpu or cuda", name, type);
}

}  // namespace

nb::dlpack::dtype dlpack_type(ScalarType type) {
  constexpr std::array kCodes = {Code::UInt,   Code::Int,   Code::Int,  Code::Float,
                                 Code::Bfloat, Code::Float, Code::Float};
  return {static_cast<uint8_t>(kCodes.at(static_cast<size_t>(type))),
          static_cast<uint8_t>(element_bytes(type) * 8), 1};
}

ScalarType scalar_type(nb::dlpack::dtype dtype) {
  for (int i = 0; i < static_cast<int>(ScalarType::kOther); ++i) {
    if (dlpack_type(static_cast<ScalarType>(i)) == dtype) return static_cast<ScalarType>(i);
  }
  return ScalarType::kOther;
}

TensorView view_of_array(const Array& array, std::string_view name) {
  if (array.ndim() != 1 && array.ndim() != 2) {
    refuse("{} has {} dimensions, but must be a vector or a matrix", name, array.ndim());
  }
  TensorView view{.data = static_cast<const std::byte*>(array.data()),
                  .type = scalar_type(array.dtype()),
                  .dims = static_cast<int>(array.ndim()),
                  .device = device_of(array, name)};
  for (size_t dim = 0; dim < array.ndim(); ++dim) {
    view.sizes[dim] = static_cast<int64_t>(array.shape(dim));
    view.strides[dim] = array.stride(dim);
  }
  return view;
}

nb::object to_capsule(const Tensor& tensor) {
  const MutableTensorView& view = tensor.view;
  const nb::capsule owner(new Memory(tensor.memory),
                          [](void* memory) noexcept { delete static_cast<Memory*>(memory); });
  const std::array shape = {static_cast<size_t>(view.rows()), static_cast<size_t>(view.columns())};
  const int device =
      view.device.type == DeviceType::kCpu ? nb::device::cpu::value : nb::device::cuda::value;
  return nb::ndarray<>(view.data, view.dims, shape.data(), owner, view.strides.data(),
                       dlpack_type(view.type), device, view.device.index)
      .cast();
}

Batch to_batch(BatchArrays arrays) {
  const auto view = [](const std::optional<Array>& array, std::string_view name) {
    return array ? std::optional(view_of_array(*array, name)) : std::nullopt;
  };
  Batch batch{.keys = std::move(arrays.keys),
              .values = view_of_array(arrays.values, "values"),
              .lengths = view(arrays.lengths, "lengths"),
              .offsets = view(arrays.offsets, "offsets"),
              .weights = view(arrays.weights, "weights"),
              .stride_per_key = std::move(arrays.stride_per_key),
              .inverse_indices = view(arrays.inverse_indices, "inverse_indices")};
  batch.owners.push_back(std::make_shared<const BatchArrays>(std::move(arrays)));
  return batch;
}

}  // namespace shardwright::python
