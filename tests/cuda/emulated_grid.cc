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

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

thread_local const Reach* reach = nullptr;
thread_local std::vector<Copy> copies_in_flight;

[[noreturn]] void stop(const void* address, const char* what) {
  std::fprintf(stderr, "a kernel used %p, which is %s\n", address, what);
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_print_stack_trace();
#endif
  std::abort();
}

bool is_mapped(const void* address) {
  const auto after = reach->mapped.upper_bound(address);
  if (after == reach->mapped.begin()) return false;
  const auto& [first, bytes] = *std::prev(after);
  return address < static_cast<const std::byte*>(first) + bytes;
}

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
    for (const int thread : shuffled(threads_of<Args>(), random)) {
      body(thread);
      if (!copies_in_flight.empty()) stop(copies_in_flight[0].to, "still being copied to");
    }
  }

  template <typename T>
  T read(const T& field) const {
    return field;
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
  if (at - reinterpret_cast<uintptr_t>(reach->memory.data()) >= reach->memory.size() &&
      !is_mapped(address)) {
    stop(address, "not its GPU's memory");
  }
  if ((at & (alignment - 1)) != 0) stop(address, "misaligned");
}

void check_emulated_host_access(const void* address) {
  if (!is_mapped(address)) stop(address, "not mapped for its GPU");
}

// The bytes arrive as late as they may.
void start_emulated_copy(void* to, const void* from, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(to) % bytes != 0) stop(to, "misaligned");
  copies_in_flight.push_back({to, from, bytes});
}

void finish_emulated_copies() {
  for (const auto& [to, from, bytes] : copies_in_flight) std::memcpy(to, from, bytes);
  copies_in_flight.clear();
}

std::function<void(const Reach&, Random&)> prepare_on_cpu(const Kernel& kernel) {
  std::function<void(const Reach&, Random&)> run;
  visit_compiled(kernel, [&](const auto& args) {
    run = [args](const Reach& allowed, Random& random) {
      reach = &allowed;
      run_grids(args, random);
    };
  });
  return run;
}

}  // namespace shardwright::cuda
