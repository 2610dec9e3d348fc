#include "shardwright/core/error.h"
#include "shardwright/quant/cuda/gpu.h"

namespace shardwright::cuda {

int gpu_count() { return 0; }

Gpu& open_gpu(int /*index*/) {
  fail(ErrorKind::kUnavailable,
       "this build cannot look up on cuda, because it was made without --config=cuda; a plan made "
       "for GPUs can be rehearsed on device cpu");
}

}  // namespace shardwright::cuda
