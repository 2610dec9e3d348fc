#pragma once

#include <cstddef>
#include <span>

#include "shardwright/core/random.h"
#include "shardwright/quant/cuda/kernels.h"

namespace shardwright::cuda {

// Runs a kernel's body on this thread, for each block and thread of its grid, in a shuffled order.
// It ends the process at an access that is misaligned or lies outside `memory`.
void run_on_cpu(const Kernel& kernel, std::span<const std::byte> memory, Random& random);

}  // namespace shardwright::cuda
