#include "shardwright/quant/cuda/transfer.h"

#include "shardwright/core/error.h"

namespace shardwright::cuda {
namespace {

bool is_on_host(const TensorView& view) { return view.device.type == DeviceType::kCpu; }

void copy_within(const TensorView& from, const MutableTensorView& to, Stream& stream) {
  stream.launch(CopyKernel{.from = from.data,
                           .to = to.data,
                           .rows = from.rows(),
                           .columns = from.columns(),
                           .element_bytes = element_bytes(from.type),
                           .from_strides = {from.strides[0], from.strides[1]},
                           .to_strides = {to.strides[0], to.strides[1]}});
}

}  // namespace

void copy_tensor(const TensorView& from, const MutableTensorView& to, Stream& stream) {
  if (from.size() == 0) return;
  for (const TensorView& view : {from, TensorView(to)}) {
    if (is_on_host(view) || view.device == stream.gpu().id()) continue;
    fail(ErrorKind::kInternal, "a tensor on cuda:{} was given to a stream of cuda:{}",
         view.device.index, stream.gpu().id().index);
  }
  if (is_on_host(from) == is_on_host(to)) {
    return is_on_host(from) ? copy_elements(from, to) : copy_within(from, to, stream);
  }
  // Only contiguous bytes cross the bus, so each side packs or unpacks its own.
  const auto packed_like = [&](const TensorView& view) {
    return is_on_host(view) ? Tensor::matrix(view.type, view.rows(), view.columns())
                            : allocate_matrix(view.type, view.rows(), view.columns(), stream);
  };
  if (!from.is_contiguous() || !to.is_contiguous()) {
    const Tensor packed = packed_like(from.is_contiguous() ? TensorView(to) : from);
    copy_tensor(from, packed.view, stream);
    return copy_tensor(packed.view, to, stream);
  }
  if (is_on_host(from)) return stream.upload(to.data, from.data, from.size_bytes());
  stream.download(to.data, from.data, from.size_bytes());
}

Tensor copy_to_host(const TensorView& view, Stream& stream) {
  Tensor copy = Tensor::matrix(view.type, view.rows(), view.columns());
  copy.view.dims = view.dims;
  copy_tensor(view, copy.view, stream);
  return copy;
}

Tensor copy_to_gpu(const TensorView& view, Stream& stream) {
  Tensor copy = allocate_matrix(view.type, view.rows(), view.columns(), stream);
  copy.view.dims = view.dims;
  copy_tensor(view, copy.view, stream);
  return copy;
}

Tensor allocate_matrix(ScalarType type, int64_t rows, int64_t columns, Stream& stream) {
  Tensor tensor{.memory = stream.allocate(
                    saturating_mul(saturating_mul(rows, columns), element_bytes(type)))};
  tensor.view = MutableTensorView::matrix(tensor.memory.get(), type, rows, columns);
  tensor.view.device = stream.gpu().id();
  return tensor;
}

void copy_anywhere(const TensorView& from, const MutableTensorView& to) {
  if (is_on_host(from) && is_on_host(to)) return copy_elements(from, to);
  const std::shared_ptr<Stream> stream =
      open_gpu((is_on_host(from) ? to.device : from.device).index).new_stream();
  if (!is_on_host(from) && !is_on_host(to) && from.device != to.device) {
    return copy_anywhere(copy_to_host(from, *stream).view, to);
  }
  copy_tensor(from, to, *stream);
  stream->synchronize();
}

}  // namespace shardwright::cuda
