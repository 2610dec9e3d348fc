#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <span>

#include "shardwright/core/random.h"
#include "shardwright/quant/cuda/kernels.h"

namespace shardwright::cuda {

// What a kernel may touch.
struct Reach {
  std::span<const std::byte> memory;
  const std::map<const void*, int64_t>& mapped;  // Blocks of the host, with their sizes.
};

// Takes a copy of the arguments, as a launch does. The result runs the kernel's body on its thread,
// for each block and thread of the grid, in a shuffled order. It ends the process at an access that
// is misaligned or out of reach.
std::function<void(const Reach&, Random&)> prepare_on_cpu(const Kernel& kernel);

}  // namespace shardwright::cuda
