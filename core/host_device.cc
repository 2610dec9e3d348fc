#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/device.h"
#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr int64_t kCacheLineBytes = 64;
constexpr int64_t kPageBytes = 4096;
constexpr int64_t kHugePageBytes = int64_t{2} << 20;

// The number after `key` in a file of "key number" lines; with no key, the file's first number.
std::optional<int64_t> read_number(const std::filesystem::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    int64_t number = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number) {
      return number;
    }
  }
  return std::nullopt;
}

// What this process's control group, and each above it, may still take. Cached files count as free.
int64_t cgroup_room_bytes() {
  std::ifstream file("/proc/self/cgroup");
  int64_t room = kUnlimited;
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with("0::/")) continue;
    for (std::filesystem::path group = line.substr(4);; group = group.parent_path()) {
      const std::filesystem::path folder = "/sys/fs/cgroup" / group;
      if (const auto limit = read_number(folder / "memory.max")) {
        room = std::min(room, *limit - read_number(folder / "memory.stat", "anon ").value_or(0));
      }
      if (group.empty()) break;
    }
  }
  return std::max<int64_t>(room, 0);
}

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

  int64_t available_bytes() const override {
    const std::optional<int64_t> kib = read_number("/proc/meminfo", "MemAvailable:");
    return std::min(kib ? *kib * 1024 : kUnlimited, cgroup_room_bytes());
  }
};

}  // namespace

Device& host_device() {
  static HostDevice device;
  return device;
}

}  // namespace shardwright
