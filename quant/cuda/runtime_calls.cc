#include "shardwright/quant/cuda/runtime_calls.h"

#include <cuda.h>

#include "shardwright/core/error.h"

namespace shardwright::cuda {
namespace {

// Linking the driver's functions would keep the program from starting where there is no driver.
template <typename Function>
Function* from_driver(const char* name) {
  constexpr unsigned kVersion = 12000;
  void* address = nullptr;
  ignore(cudaGetDriverEntryPointByVersion(name, &address, kVersion, cudaEnableDefault, nullptr));
  if (address == nullptr) fail(ErrorKind::kUnavailable, "the NVIDIA driver lacks {}", name);
  return reinterpret_cast<Function*>(address);
}

struct Driver {
  decltype(&cuDeviceGet) get_device = from_driver<decltype(cuDeviceGet)>("cuDeviceGet");
  decltype(&cuDevicePrimaryCtxRetain) retain_context =
      from_driver<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");
  decltype(&cuCtxPushCurrent) push = from_driver<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent");
  decltype(&cuCtxPopCurrent) pop = from_driver<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

}  // namespace

void check(cudaError_t status, int gpu, std::string_view action) {
  if (status == cudaSuccess) return;
  ignore(status);
  fail(ErrorKind::kUnavailable, "cuda:{}: cannot {}: {} ({})", gpu, action,
       cudaGetErrorString(status), cudaGetErrorName(status));
}

void ignore(cudaError_t status) {
  if (status != cudaSuccess) static_cast<void>(cudaGetLastError());
}

Context primary_context(int gpu) {
  check(cudaInitDevice(gpu, 0, 0), gpu, "start");
  CUdevice device = 0;
  Context context = nullptr;
  CUresult status = driver().get_device(&device, gpu);
  if (status == CUDA_SUCCESS) status = driver().retain_context(&context, device);
  if (status == CUDA_SUCCESS) return context;
  fail(ErrorKind::kUnavailable, "cuda:{}: cannot start: the driver gave error {}", gpu,
       static_cast<int>(status));
}

OnGpu::OnGpu(Context context) : is_pushed_(driver().push(context) == CUDA_SUCCESS) {
  ignore(cudaThreadExchangeStreamCaptureMode(&capture_mode_));
}

OnGpu::~OnGpu() {
  ignore(cudaThreadExchangeStreamCaptureMode(&capture_mode_));
  Context popped = nullptr;
  if (is_pushed_) driver().pop(&popped);
}

}  // namespace shardwright::cuda
