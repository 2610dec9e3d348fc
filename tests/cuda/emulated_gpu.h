// Four GPUs made of host memory. A test that links this gets them from open_gpu().
//
// They are as unforgiving as cuda/gpu.h allows:
// - Their memory is protected from the host and from each other, and a kernel may touch no other.
// - Stream memory is poisoned for AddressSanitizer until the stream reaches its allocation, and
//   again once it reaches the drop. New memory holds NaNs.
// - A copy between two of them must not name a stream's memory (cuda/peer_access.h).
// - Work runs only when something waits for it, and the streams that it waits for run first.
// - Kernels are the real bodies on the real grid. Blocks, and the threads of each step, run in a
//   shuffled order.

#pragma once

#include <array>
#include <cstdint>

#include "shardwright/quant/cuda/kernels.h"

namespace shardwright::cuda {

struct EmulatedCounters {
  std::array<int64_t, std::variant_size_v<Kernel>> launches_by_kernel = {};
  int64_t launches = 0;   // Of any kernel that has blocks.
  int64_t transfers = 0;  // Uploads and downloads.
  int64_t allocations = 0;
  int64_t lasting_bytes = 0;  // Allocated by Gpu::allocate().
  int64_t host_waits = 0;
  int64_t bytes_from_peers = 0;
  int64_t peak_stream_bytes = 0;

  template <typename Args>
  int64_t launches_of() const {
    return launches_by_kernel[Kernel(Args{}).index()];
  }
};

// Since the last call. Lets all work finish first.
EmulatedCounters take_counters(int gpu);

// Makes every allocation of more than this fail.
void limit_emulated_memory(int gpu, int64_t bytes);

// Makes copies from other GPUs report success, and write nothing.
void lose_peer_copies(int gpu, bool loses);

}  // namespace shardwright::cuda
