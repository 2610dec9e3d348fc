#include "shardwright/sharding/lookup/output_buffers.h"

#include <string>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

std::string describe(DeviceId device) {
  return device.type == DeviceType::kCpu ? "cpu" : "cuda:" + std::to_string(device.index);
}

}  // namespace

void check_output_buffers(std::span<const MutableTensorView> buffers, const OutputLayout& layout,
                          const BoundBatch& batch, DeviceId device) {
  if (buffers.size() != layout.matrices.size()) {
    refuse("{} given, but the model writes {}", counted(std::ssize(buffers), "output buffer"),
           layout.matrices.size());
  }
  for (size_t m = 0; m < buffers.size(); ++m) {
    const MutableTensorView& view = buffers[m];
    const OutputMatrix& expected = layout.matrices[m];
    const int64_t rows = batch.rows_of(m);
    if (view.type != layout.dtype || view.dims != 2 || view.rows() != rows ||
        view.columns() != expected.columns || view.device != device) {
      refuse("the buffer for output {} is {} on {}, but must be {} [{}, {}] on {}",
             in_quotes(expected.name), describe_tensor(view), describe(view.device), layout.dtype,
             rows, expected.columns, describe(device));
    }
    if (overlaps_itself(view)) {
      refuse("the buffer for output {} has strides [{}, {}], so its elements overlap",
             in_quotes(expected.name), view.strides[0], view.strides[1]);
    }
  }
}

}  // namespace shardwright
