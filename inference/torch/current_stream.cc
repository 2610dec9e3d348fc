#include "shardwright/inference/torch/current_stream.h"

#include <c10/cuda/CUDAStream.h>

namespace shardwright {

void* current_stream(int gpu) {
  return c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(gpu)).stream();
}

}  // namespace shardwright
