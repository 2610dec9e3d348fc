// Between LibTorch's tensors and Shardwright's views. Neither direction copies an element.

#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include "shardwright/core/error.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright {

// In the order of ScalarType.
inline constexpr std::array kTorchTypes = {at::kByte,     at::kInt,   at::kLong,  at::kHalf,
                                           at::kBFloat16, at::kFloat, at::kDouble};
static_assert(kTorchTypes.size() == static_cast<size_t>(ScalarType::kOther));

inline at::ScalarType torch_type(ScalarType type) {
  return kTorchTypes.at(static_cast<size_t>(type));
}

inline at::Device torch_device(DeviceId device) {
  if (device.type == DeviceType::kCpu) return at::kCPU;
  return {at::kCUDA, static_cast<at::DeviceIndex>(device.index)};
}

// Views a vector or a matrix with any strides. `what` names it in errors. Whether its type and its
// device suit the job is for the code that reads the view to say.
inline TensorView view_tensor(const at::Tensor& tensor, std::string_view what) {
  if (!tensor.defined()) refuse("{} is an undefined tensor", what);
  if (!tensor.is_cpu() && !tensor.is_cuda()) {
    refuse("{} is on device {}, whose memory cannot be read; move it to the cpu", what,
           tensor.device().str());
  }
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_neg()) {
    refuse("{} is sparse, nested or lazily negated, but must be a plain strided tensor", what);
  }
  if (tensor.dim() != 1 && tensor.dim() != 2) {
    refuse("{} has {} dimensions, but must be a vector or a matrix", what, tensor.dim());
  }
  const auto* type = std::ranges::find(kTorchTypes, tensor.scalar_type());
  if (type == kTorchTypes.end()) {
    refuse("{} has dtype {}; ids and lengths are int32 or int64, and the rest floating point", what,
           c10::toString(tensor.scalar_type()));
  }
  TensorView view{.data = static_cast<const std::byte*>(tensor.const_data_ptr()),
                  .type = static_cast<ScalarType>(type - kTorchTypes.begin()),
                  .dims = static_cast<int>(tensor.dim())};
  std::ranges::copy(tensor.sizes(), view.sizes.begin());
  std::ranges::copy(tensor.strides(), view.strides.begin());
  if (tensor.is_cuda()) view.device = {DeviceType::kCuda, static_cast<int>(tensor.get_device())};
  return view;
}

// As view_tensor(), for a tensor that is about to be overwritten.
inline MutableTensorView view_buffer(const at::Tensor& tensor, std::string_view what) {
  const TensorView view = view_tensor(tensor, what);
  if (tensor.requires_grad()) refuse("{} requires a gradient, so it cannot be overwritten", what);
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();  // Tells autograd.
  auto* data = static_cast<std::byte*>(tensor.mutable_data_ptr());
  return {data, view.type, view.dims, view.sizes, view.strides, view.device};
}

// Keeps the memory of a view of `tensor` alive.
inline std::shared_ptr<const void> owner_of(const at::Tensor& tensor) {
  return std::make_shared<const c10::Storage>(tensor.storage());
}

// A tensor over the view's memory, which holds `owner` for as long as it lives.
inline at::Tensor wrap_view(const TensorView& view, std::shared_ptr<const void> owner) {
  const auto dims = static_cast<size_t>(view.dims);
  const at::Device device = torch_device(view.device);
  return at::for_blob(const_cast<std::byte*>(view.data), at::IntArrayRef(view.sizes.data(), dims))
      .strides(at::IntArrayRef(view.strides.data(), dims))
      .deleter([owner = std::move(owner)](void*) {})
      .options(at::TensorOptions(device).dtype(torch_type(view.type)))
      .target_device(device)
      .make_tensor();
}

inline at::Tensor wrap_tensor(const Tensor& tensor) {
  return wrap_view(tensor.view, tensor.memory);
}

}  // namespace shardwright
