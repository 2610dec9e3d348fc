// PyTorch's tensors as views, and back, through DLPack's table of C functions. That makes no
// capsule and calls no Python, so it is several times as fast as arrays.h.

#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "shardwright/core/tensor_view.h"

struct DLPackExchangeAPI;

namespace shardwright::python {

// Every method needs the GIL.
class TensorExchange {
 public:
  // `tensor_type` is torch.Tensor, and must outlive this.
  explicit TensorExchange(nanobind::handle tensor_type);

  // Valid while `tensor` lives. Unset unless it is a vector of int32 or int64 on the host, and of
  // that very type: a subclass may keep its elements elsewhere.
  std::optional<TensorView> view_of_indices(nanobind::handle tensor) const;

  // For a matrix on the host, once a tensor has had a view. The result keeps its memory alive.
  nanobind::object to_python(Tensor matrix) const;

 private:
  nanobind::handle tensor_type_;
  const DLPackExchangeAPI* api_;  // Null before PyTorch 2.10. Then no tensor has a view.
};

}  // namespace shardwright::python
