// What nvcc compiles. Both functions queue work on a stream of the current device.

#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "shardwright/quant/cuda/kernels.h"

namespace shardwright::cuda {

cudaError_t launch_kernel(const Kernel& kernel, cudaStream_t stream);

// A kernel's arguments may take 4,096 bytes on any GPU and driver.
inline constexpr int64_t kMostInlineBytes = 4064;

// Copies up to kMostInlineBytes from the host, as the argument of a kernel. The launch takes its
// own copy, and so does a graph that captures it. It needs no pinned memory and no copy engine.
cudaError_t launch_inline_copy(std::byte* to, const std::byte* from, int64_t bytes,
                               cudaStream_t stream);

}  // namespace shardwright::cuda
