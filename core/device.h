// Where memory lives.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "shardwright/core/enum_names.h"

namespace shardwright {

enum class DeviceType { kCpu, kCuda };
constexpr auto enum_names(DeviceType) { return std::array{"cpu", "cuda"}; }

struct DeviceId {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  bool operator==(const DeviceId&) const = default;
};

inline constexpr int64_t kCacheLineBytes = 64;

// Uninitialized memory, freed with its last reference.
using Memory = std::shared_ptr<std::byte>;

// The memory of one device. Safe to call from any thread.
class Device {
 public:
  virtual ~Device() = default;

  virtual DeviceId id() const = 0;

  // Aligned to a cache line. Throws ErrorKind::kUnavailable if there is not enough.
  virtual Memory allocate(int64_t bytes) = 0;

  // What could be allocated now without swapping or being killed.
  virtual int64_t available_bytes() const = 0;
};

// This process's own memory. Large blocks lie on huge pages where the kernel allows it.
Device& host_device();

}  // namespace shardwright
