// cuda/gpu.h over the CUDA runtime.

#include <algorithm>
#include <limits>
#include <map>
#include <mutex>

#include "shardwright/core/error.h"
#include "shardwright/quant/cuda/gpu.h"
#include "shardwright/quant/cuda/launch.h"
#include "shardwright/quant/cuda/pinned_uploader.h"
#include "shardwright/quant/cuda/runtime_calls.h"
#include "shardwright/quant/cuda/tuning.h"

namespace shardwright::cuda {
namespace {

constexpr int kLeastComputeMajor = 8;

void check_allocation(cudaError_t status, int gpu, int64_t bytes) {
  if (status != cudaSuccess) check(status, gpu, "allocate " + format_bytes(bytes));
}

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int gpu_index);

  DeviceId id() const override { return {DeviceType::kCuda, index}; }
  std::string name() const override { return name_; }
  int64_t granule_bytes() const override { return tuning().granule_bytes; }

  double peak_bytes_per_second() const override {
    // Data moves on both edges of the clock, whose rate is in kHz.
    return 2e3 * attribute(cudaDevAttrMemoryClockRate) *
           attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
  }

  Memory allocate(int64_t bytes) override {
    const OnGpu on_gpu(context);
    ignore(cudaMemPoolTrimTo(pool, 0));
    void* data = nullptr;
    check_allocation(cudaMalloc(&data, std::max<int64_t>(bytes, 1)), index, bytes);
    return {static_cast<std::byte*>(data), [this](std::byte* memory) {
              const OnGpu on_owner(context);
              ignore(cudaDeviceSynchronize());  // cudaFree() may do this, but does not promise to.
              ignore(cudaFree(memory));
            }};
  }

  int64_t available_bytes() const override {
    const OnGpu on_gpu(context);
    ignore(cudaMemPoolTrimTo(pool, 0));
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), index, "ask for its free memory");
    return static_cast<int64_t>(free);
  }

  std::shared_ptr<Stream> new_stream() override;
  std::shared_ptr<Stream> stream(void* handle) override;

  void synchronize() override {
    const OnGpu on_gpu(context);
    check(cudaDeviceSynchronize(), index, "finish its work");
  }

  Memory allocate_mapped(int64_t bytes) override {
    const OnGpu on_gpu(context);
    void* data = nullptr;
    check(cudaHostAlloc(&data, bytes, cudaHostAllocMapped), index, "pin host memory");
    return {static_cast<std::byte*>(data), [this](std::byte* memory) {
              const OnGpu on_owner(context);
              ignore(cudaDeviceSynchronize());
              ignore(cudaFreeHost(memory));
            }};
  }

  // It fails if another library has enabled it, or the hardware cannot. Neither matters.
  void enable_peer_access(Gpu& peer) override {
    const OnGpu on_gpu(context);
    ignore(cudaDeviceEnablePeerAccess(peer.id().index, 0));
  }

  const int index;
  Context context = nullptr;
  cudaMemPool_t pool = nullptr;
  PinnedUploader uploader;

 private:
  int attribute(cudaDeviceAttr which) const {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, index), index, "describe itself");
    return value;
  }

  std::string name_;
};

class CudaStream final : public Stream, public std::enable_shared_from_this<CudaStream> {
 public:
  CudaStream(CudaGpu& gpu, cudaStream_t stream, bool is_own)
      : gpu_(gpu), index_(gpu.index), stream_(stream), is_own_(is_own) {}

  ~CudaStream() override {
    if (!is_own_) return;
    const OnGpu on_gpu(gpu_.context);
    ignore(cudaStreamDestroy(stream_));  // Work that is queued still runs.
  }

  Gpu& gpu() const override { return gpu_; }
  void* handle() const override { return stream_; }

  Memory allocate(int64_t bytes) override {
    if (bytes == 0) return nullptr;
    const OnGpu on_gpu(gpu_.context);
    void* data = nullptr;
    check_allocation(cudaMallocFromPoolAsync(&data, bytes, gpu_.pool, stream_), index_, bytes);
    return {static_cast<std::byte*>(data), [self = shared_from_this()](std::byte* memory) {
              const OnGpu on_owner(self->gpu_.context);
              ignore(cudaFreeAsync(memory, self->stream_));
            }};
  }

  void upload(std::byte* to, const std::byte* from, int64_t bytes) override {
    const OnGpu on_gpu(gpu_.context);
    // A graph would record the address of a pinned block, and not what it holds now.
    if (bytes > kMostInlineBytes && !is_capturing()) {
      return gpu_.uploader.upload(to, from, bytes, stream_);
    }
    for (int64_t done = 0; done < bytes; done += kMostInlineBytes) {
      const int64_t size = std::min(kMostInlineBytes, bytes - done);
      check(launch_inline_copy(to + done, from + done, size, stream_), index_, "launch a kernel");
    }
  }

  void download(std::byte* to, const std::byte* from, int64_t bytes) override {
    if (bytes == 0) return;
    const OnGpu on_gpu(gpu_.context);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_), index_,
          "copy to the host");
    synchronize();
  }

  void copy(Address to, Address from, int64_t bytes) override {
    if (bytes == 0) return;
    const OnGpu on_gpu(gpu_.context);
    check(to.gpu == from.gpu
              ? cudaMemcpyAsync(to.data, from.data, bytes, cudaMemcpyDeviceToDevice, stream_)
              : cudaMemcpyPeerAsync(to.data, to.gpu, from.data, from.gpu, bytes, stream_),
          index_, "copy between GPUs");
  }

  void launch(const Kernel& kernel) override {
    if (blocks_of(kernel) == 0) return;
    const OnGpu on_gpu(gpu_.context);
    check(launch_kernel(kernel, stream_), index_, "launch a kernel");
  }

  // An event must belong to the GPU whose stream records it, and a null handle means the default
  // stream of whichever GPU is current. It may be destroyed while a stream still waits for it.
  void wait_for(Stream& other) override {
    const auto& source = static_cast<const CudaStream&>(other);
    const OnGpu on_source(source.gpu_.context);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), index_, "create an event");
    cudaError_t status = cudaEventRecord(event, source.stream_);
    if (status == cudaSuccess) {
      const OnGpu on_gpu(gpu_.context);
      status = cudaStreamWaitEvent(stream_, event, cudaEventWaitDefault);
    }
    ignore(cudaEventDestroy(event));
    check(status, index_, "wait for another stream");
  }

  void synchronize() override {
    const OnGpu on_gpu(gpu_.context);
    check(cudaStreamSynchronize(stream_), index_, "finish a stream's work");
  }

  bool is_capturing() override {
    const OnGpu on_gpu(gpu_.context);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(stream_, &capture), index_, "use the stream");
    return capture != cudaStreamCaptureStatusNone;
  }

 private:
  CudaGpu& gpu_;
  const int index_;
  cudaStream_t stream_;
  const bool is_own_;
};

CudaGpu::CudaGpu(int gpu_index) : index(gpu_index), uploader(gpu_index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), index, "describe itself");
  name_ = properties.name;
  if (properties.major < kLeastComputeMajor) {
    fail(ErrorKind::kUnavailable, "cuda:{} ({}) has compute capability {}.{}, but {}.0 is needed",
         index, name_, properties.major, properties.minor, kLeastComputeMajor);
  }
  context = primary_context(index);
  const OnGpu on_gpu(context);
  // A pool of our own, so that its settings are nobody else's. By default a pool hands its memory
  // back at every synchronization, and the next call would pay to map it again.
  cudaMemPoolProps where{};
  where.allocType = cudaMemAllocationTypePinned;
  where.location.type = cudaMemLocationTypeDevice;
  where.location.id = index;
  check(cudaMemPoolCreate(&pool, &where), index, "create a memory pool");
  uint64_t kept_bytes = std::numeric_limits<uint64_t>::max();
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes), index,
        "set up a memory pool");
}

std::shared_ptr<Stream> CudaGpu::new_stream() {
  const OnGpu on_gpu(context);
  cudaStream_t created = nullptr;
  check(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking), index, "create a stream");
  return std::make_shared<CudaStream>(*this, created, true);
}

std::shared_ptr<Stream> CudaGpu::stream(void* handle) {
  return std::make_shared<CudaStream>(*this, static_cast<cudaStream_t>(handle), false);
}

}  // namespace

int gpu_count() {
  int count = 0;  // Without a driver it is not written.
  const cudaError_t status = cudaGetDeviceCount(&count);
  ignore(status);
  return status == cudaSuccess ? count : 0;
}

Gpu& open_gpu(int index) {
  // Never destroyed: by then the runtime may have shut down.
  static auto& mutex = *new std::mutex;
  static auto& gpus = *new std::map<int, CudaGpu>;
  const std::lock_guard lock(mutex);
  if (const auto found = gpus.find(index); found != gpus.end()) return found->second;

  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    ignore(status);
    fail(ErrorKind::kUnavailable,
         "this machine cannot look up on cuda: {}; a plan made for GPUs can be rehearsed on device "
         "cpu",
         status == cudaErrorInsufficientDriver ? "it has no NVIDIA driver for CUDA 13 or later"
                                               : cudaGetErrorString(status));
  }
  if (index < 0 || index >= count) {
    fail(ErrorKind::kUnavailable, "there is no cuda:{}; this process sees {}", index,
         counted(count, "GPU"));
  }
  return gpus.try_emplace(index, index).first->second;
}

}  // namespace shardwright::cuda
