#include <sys/mman.h>

#include <cstdlib>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/device.h"
#include "shardwright/core/error.h"
#include "shardwright/core/process_limits.h"

namespace shardwright {
namespace {

constexpr int64_t kPageBytes = 4096;
constexpr int64_t kHugePageBytes = int64_t{2} << 20;

Memory allocate_small(int64_t bytes) {
  void* block = std::aligned_alloc(kCacheLineBytes, round_up(bytes + 1, kCacheLineBytes));
  if (block == nullptr) return nullptr;
  return {static_cast<std::byte*>(block), std::free};
}

// A mapping of its own goes back to the system when freed, and can start on a huge page.
Memory allocate_large(int64_t bytes) {
  const int64_t mapped = saturating_add(bytes, kHugePageBytes);
  void* map = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (map == MAP_FAILED) return nullptr;
  auto* start = static_cast<std::byte*>(map) + (-reinterpret_cast<uintptr_t>(map) % kHugePageBytes);
  madvise(start, bytes / kPageBytes * kPageBytes, MADV_HUGEPAGE);  // If refused, only slower.
  return {start, [map, mapped](std::byte*) { munmap(map, mapped); }};
}

class HostDevice final : public Device {
 public:
  DeviceId id() const override { return {}; }

  Memory allocate(int64_t bytes) override {
    Memory memory = bytes < kHugePageBytes ? allocate_small(bytes) : allocate_large(bytes);
    if (!memory) fail(ErrorKind::kUnavailable, "cannot allocate {}", format_bytes(bytes));
    return memory;
  }

  int64_t available_bytes() const override { return available_host_bytes(); }
};

}  // namespace

Device& host_device() {
  static HostDevice device;
  return device;
}

}  // namespace shardwright
