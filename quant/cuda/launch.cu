#include <cstring>

#include "shardwright/quant/cuda/bodies.h"
#include "shardwright/quant/cuda/launch.h"

namespace shardwright::cuda {
namespace {

template <typename Args>
struct GpuBlock {
  const int64_t index;
  Shared<Args>& shared;
  bool has_stepped = false;  // Known when compiling, so a kernel of one step has no barrier.

  template <typename Step>
  SHARDWRIGHT_BODY void step(const Step& body) {
#ifdef __CUDA_ARCH__
    if (has_stepped) __syncthreads();
    has_stepped = true;
    body(static_cast<int>(threadIdx.x));
#endif
  }

  template <typename T>
  SHARDWRIGHT_BODY T read(const T& field) {
    step([](int /*thread*/) {});
    return field;
  }
};

// The most registers that a thread may take. The general lookup needs more than the others.
template <typename Args>
constexpr int kRegisters = 64;
template <>
constexpr int kRegisters<LookupKernel> = 128;
template <>
constexpr int kRegisters<CachedLookupKernel> = 168;

// How many blocks must fit a multiprocessor's 65,536 registers.
template <typename Args>
constexpr int kResidentBlocks = 65'536 / kRegisters<Args> / threads_of<Args>();

template <typename Args>
__global__ void __launch_bounds__(threads_of<Args>(), kResidentBlocks<Args>)
    run(const __grid_constant__ Args args, const int64_t first_block) {
  // Bytes, because shared memory cannot have the initializers that a LookupTask has.
  __shared__ alignas(Shared<Args>) std::byte shared[sizeof(Shared<Args>)];
  GpuBlock<Args> block{first_block + blockIdx.x, *reinterpret_cast<Shared<Args>*>(shared)};
  run_block(args, block);
}

struct InlineBytes {
  std::byte data[kMostInlineBytes];
};

__global__ void copy_inline(const __grid_constant__ InlineBytes from, std::byte* to, int bytes) {
  const auto i = static_cast<int>(blockIdx.x * kBlockThreads + threadIdx.x);
  if (i < bytes) to[i] = from.data[i];
}

// Unlike <<<>>>, this returns the launch's own error and not one that another library left behind.
template <typename... Parameters>
cudaError_t launch(void (*kernel)(Parameters...), int64_t blocks, int threads, cudaStream_t stream,
                   const std::type_identity_t<Parameters>&... arguments) {
  void* addresses[] = {const_cast<Parameters*>(&arguments)...};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), static_cast<unsigned>(blocks),
                          threads, addresses, 0, stream);
}

template <typename Args>
cudaError_t launch_grids(const Args& args, cudaStream_t stream) {
  cudaError_t status = cudaSuccess;
  for_each_grid(args.blocks(), kMostGridBlocks, [&](int64_t first, int64_t blocks) {
    if (status == cudaSuccess)
      status = launch(run<Args>, blocks, threads_of<Args>(), stream, args, first);
  });
  return status;
}

}  // namespace

cudaError_t launch_kernel(const Kernel& kernel, cudaStream_t stream) {
  cudaError_t status = cudaSuccess;
  visit_compiled(kernel, [&](const auto& args) { status = launch_grids(args, stream); });
  return status;
}

cudaError_t launch_inline_copy(std::byte* to, const std::byte* from, int64_t bytes,
                               cudaStream_t stream) {
  InlineBytes argument{};
  std::memcpy(argument.data, from, bytes);
  return launch(copy_inline, ceil_div(bytes, kBlockThreads), kBlockThreads, stream, argument, to,
                static_cast<int>(bytes));
}

}  // namespace shardwright::cuda
