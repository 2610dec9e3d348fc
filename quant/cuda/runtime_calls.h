// What every call to the CUDA runtime needs around it.

#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

struct CUctx_st;

namespace shardwright::cuda {

// Throws ErrorKind::kUnavailable unless `status` is success. `action` follows "cannot".
void check(cudaError_t status, int gpu, std::string_view action);

// For a destructor, which has nobody to tell. The runtime also keeps a thread's last error, where
// the next library to look would find it and take it for its own.
void ignore(cudaError_t status);

// The context that the runtime, in every library of the process, uses for a GPU.
using Context = CUctx_st*;
Context primary_context(int gpu);

// Makes a GPU current, and then puts back exactly what was. Going back with cudaSetDevice() would
// create a context, of several hundred MB, on GPU 0 for a thread that had none.
//
// Meanwhile the thread may make the calls that a graph capture otherwise forbids, since they would
// not be recorded. Ours need not be.
class OnGpu {
 public:
  explicit OnGpu(Context context);
  ~OnGpu();
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;

 private:
  const bool is_pushed_;  // Only false once the driver has shut down.
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace shardwright::cuda
