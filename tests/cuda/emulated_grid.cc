#include "shardwright/tests/cuda/emulated_grid.h"

#include <sanitizer/common_interface_defs.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <vector>

#include "shardwright/quant/cuda/bodies.h"

namespace shardwright::cuda {
namespace {

// Far below CUDA's limit, so that ordinary tests need several grids.
constexpr int64_t kMostEmulatedBlocks = 50;

thread_local std::span<const std::byte> reachable;

std::vector<int> shuffled(int64_t count, Random& random) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[random.between(0, i)]);
  return order;
}

template <typename Args>
struct CpuBlock {
  const int64_t index;
  Shared<Args>& shared;
  Random& random;

  template <typename Step>
  void step(const Step& body) {
    for (const int thread : shuffled(kBlockThreads, random)) body(thread);
  }
};

template <typename Args>
void run_grids(const Args& args, Random& random) {
  for_each_grid(args.blocks(), kMostEmulatedBlocks, [&](int64_t first, int64_t blocks) {
    for (const int index : shuffled(blocks, random)) {
      Shared<Args> shared;
      std::memset(static_cast<void*>(&shared), 0x7b, sizeof(shared));
      CpuBlock<Args> block{first + index, shared, random};
      run_block(args, block);
    }
  });
}

}  // namespace

void check_emulated_access(const void* address, size_t alignment) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  const bool is_inside = at - reinterpret_cast<uintptr_t>(reachable.data()) < reachable.size();
  if (is_inside && (at & (alignment - 1)) == 0) return;
  std::fprintf(stderr, "a kernel used %p, which is %s\n", address,
               is_inside ? "misaligned" : "not its GPU's memory");
  __sanitizer_print_stack_trace();
  std::abort();
}

void run_on_cpu(const Kernel& kernel, std::span<const std::byte> memory, Random& random) {
  reachable = memory;
  std::visit([&](const auto& args) { run_grids(args, random); }, kernel);
}

}  // namespace shardwright::cuda
