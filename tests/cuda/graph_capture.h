// CUDA graphs, on a real GPU or an emulated one.

#pragma once

#include <functional>

#include "shardwright/quant/cuda/gpu.h"

namespace shardwright::cuda {

// Records what `body` queues on the stream, which is not the default one. The result queues it
// there anew, and must not outlive the stream. If `body` throws, so does this.
std::function<void()> capture_graph(Stream& stream, const std::function<void()>& body);

}  // namespace shardwright::cuda
