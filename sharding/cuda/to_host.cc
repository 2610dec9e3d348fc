#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/sharding/types/outputs.h"

namespace shardwright {

Outputs to_host(Outputs outputs, void* stream) {
  const auto fetch = [stream](Tensor& tensor) {
    const DeviceId device = tensor.view.device;
    if (device.type == DeviceType::kCpu) return;
    tensor = cuda::copy_to_host(tensor.view, *cuda::open_gpu(device.index).stream(stream));
  };
  for (OutputTensor& matrix : outputs.matrices) {
    fetch(matrix.values);
    if (matrix.lengths) fetch(*matrix.lengths);
  }
  return outputs;
}

}  // namespace shardwright
