// Copies from ordinary host memory without waiting for the GPU. Handed such memory, the runtime may
// wait for the stream; handed the caller's pinned memory, it would read it after the call returns.

#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>

namespace shardwright::cuda {

// Safe for any number of threads, with its GPU current. Its blocks last as long as the process.
class PinnedUploader {
 public:
  explicit PinnedUploader(int gpu) : gpu_(gpu) {}

  // Waits only if the GPU has fallen so far behind that every block is in use.
  void upload(std::byte* to, const std::byte* from, int64_t bytes, cudaStream_t stream);

 private:
  struct Block {
    void* memory = nullptr;
    cudaEvent_t read = nullptr;  // Follows the last copy from it.
  };

  Block take();
  Block make_block() const;

  const int gpu_;
  std::mutex mutex_;
  std::deque<Block> blocks_;  // Longest unused first.
};

}  // namespace shardwright::cuda
