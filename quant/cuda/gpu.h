// How Shardwright reaches a GPU. The build picks who implements it: cuda_gpu.cc under
// --config=cuda, and otherwise no_gpu.cc. The tests link an emulated one in its place.
//
// Any thread may call anything here, whatever its current CUDA device, which is left as it was. A
// failure is an Error of kind kUnavailable. A size of 0 does nothing.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "shardwright/core/device.h"
#include "shardwright/quant/cuda/kernels.h"

namespace shardwright::cuda {

class Gpu;

// Memory on a GPU that need not be the stream's.
struct Address {
  int gpu = 0;
  std::byte* data = nullptr;
};

// A queue of work on one GPU. Work runs in order, but as late as the GPU likes: only download() and
// synchronize() wait for it. Two streams are ordered by wait_for() alone.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual Gpu& gpu() const = 0;
  virtual void* handle() const = 0;  // A cudaStream_t.

  // Aligned to 16 bytes, for work that is queued here from now until the memory is dropped. Another
  // stream must wait for this one before it uses the memory, and be waited for before the drop.
  virtual Memory allocate(int64_t bytes) = 0;

  // `from` is host memory, which may be reused as soon as this returns.
  virtual void upload(std::byte* to, const std::byte* from, int64_t bytes) = 0;
  virtual void download(std::byte* to, const std::byte* from, int64_t bytes) = 0;
  // Between two GPUs, peer_access.h applies.
  virtual void copy(Address to, Address from, int64_t bytes) = 0;
  virtual void launch(const Kernel& kernel) = 0;

  // Later work here runs after all that `other`, of any GPU, has been given so far.
  virtual void wait_for(Stream& other) = 0;
  virtual void synchronize() = 0;

  // Whether work is being recorded for a CUDA graph instead of run. Nothing may then wait for it.
  virtual bool is_capturing() = 0;
};

// Dropping what allocate() returns waits for all work on the GPU.
class Gpu : public Device {
 public:
  virtual std::string name() const = 0;
  virtual double peak_bytes_per_second() const = 0;
  // Asking a stream for less memory than this saves none.
  virtual int64_t granule_bytes() const = 0;

  // A stream that no other implicitly waits for.
  virtual std::shared_ptr<Stream> new_stream() = 0;
  // The caller's cudaStream_t, or with null the default stream. It must outlive the result and the
  // memory allocated from it.
  virtual std::shared_ptr<Stream> stream(void* handle = nullptr) = 0;

  // Waits for every stream.
  virtual void synchronize() = 0;

  // Pinned host memory, which this GPU's kernels can read and write at the same address.
  virtual Memory allocate_mapped(int64_t bytes) = 0;

  // Lets this GPU copy to and from what `peer`'s allocate() returns directly, if the hardware can.
  // Copies work without it, but go through the host.
  virtual void enable_peer_access(Gpu& peer) = 0;
};

// 0 without CUDA in the build, a driver or a GPU.
int gpu_count();

// Lives as long as the process. If there is no such GPU, the error says why.
Gpu& open_gpu(int index);

}  // namespace shardwright::cuda
