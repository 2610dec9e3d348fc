#include "shardwright/python/native/tensor_exchange.h"

#include <utility>

#include <ATen/dlpack.h>

#include "shardwright/python/native/arrays.h"

namespace shardwright::python {
namespace {

namespace nb = nanobind;

struct ExportedMatrix {
  Tensor tensor;
  DLManagedTensorVersioned managed = {.dl_tensor = {.device = {kDLCPU, 0}}};
};

const DLPackExchangeAPI* find_api(nb::handle tensor_type) {
  const nb::object found = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  if (found.is_none()) return nullptr;
  const auto capsule = nb::cast<nb::capsule>(found);
  auto* header = static_cast<const DLPackExchangeAPIHeader*>(capsule.data("dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION)
    header = header->prev_api;
  return reinterpret_cast<const DLPackExchangeAPI*>(header);
}

}  // namespace

TensorExchange::TensorExchange(nb::handle tensor_type)
    : tensor_type_(tensor_type), api_(find_api(tensor_type)) {}

std::optional<TensorView> TensorExchange::view_of_indices(nb::handle tensor) const {
  if (api_ == nullptr || !tensor.type().is(tensor_type_)) return std::nullopt;
  DLTensor given;
  if (api_->dltensor_from_py_object_no_sync(tensor.ptr(), &given) != 0) {
    PyErr_Clear();  // It is sparse, say.
    return std::nullopt;
  }
  const ScalarType type = scalar_type({given.dtype.code, given.dtype.bits, given.dtype.lanes});
  if (given.device.device_type != kDLCPU || given.ndim != 1 || !is_index_type(type))
    return std::nullopt;
  TensorView view = TensorView::vector(
      static_cast<const std::byte*>(given.data) + given.byte_offset, type, given.shape[0]);
  view.strides[0] = given.strides[0];
  return view;
}

nb::object TensorExchange::to_python(Tensor matrix) const {
  auto* const exported = new ExportedMatrix{std::move(matrix)};
  MutableTensorView& view = exported->tensor.view;
  const nb::dlpack::dtype type = dlpack_type(view.type);
  exported->managed = {.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
                       .manager_ctx = exported,
                       .deleter =
                           [](DLManagedTensorVersioned* self) {
                             delete static_cast<ExportedMatrix*>(self->manager_ctx);
                           },
                       .dl_tensor = {.data = view.data,
                                     .device = {kDLCPU, 0},
                                     .ndim = view.dims,
                                     .dtype = {type.code, type.bits, type.lanes},
                                     .shape = view.sizes.data(),
                                     .strides = view.strides.data()}};
  void* result = nullptr;
  if (api_->managed_tensor_to_py_object_no_sync(&exported->managed, &result) != 0)
    nb::raise_python_error();
  return nb::steal(static_cast<PyObject*>(result));
}

}  // namespace shardwright::python
