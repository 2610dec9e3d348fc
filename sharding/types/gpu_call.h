// What a caller says about GPUs. A model on the CPU ignores all of it.

#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "shardwright/core/tensor_view.h"

namespace shardwright {

struct GpuOptions {
  // The GPU of each rank, or one GPU for all. Empty: rank r has GPU r or, in a group, that
  // of its local rank. Ranks of one process may share a GPU, and still pass their ids and results
  // as if they did not.
  std::vector<int> indices;
  // False: a call waits for its stream, and throws if its batch was bad. True: it returns once its
  // work is queued, and what only the GPU can see is left for check_deferred().
  bool defer_errors = false;
};

// A call runs on the GPU that holds its batch, or if that is all on the host, on rank 0's. Its
// outputs lie there too.
struct GpuCall {
  // A cudaStream_t of that GPU; null is the default stream. The call's work goes behind what the
  // stream holds, and later work on it may use the outputs and reuse the batch.
  void* stream = nullptr;
  // Makes a contiguous output on that GPU, for use on the stream. By default outputs are allocated,
  // and when dropped are freed, in the stream's order, so the stream must outlive them.
  std::function<Tensor(ScalarType type, int64_t rows, int64_t columns)> allocate;
};

}  // namespace shardwright
