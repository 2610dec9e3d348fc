// The CPUs and memory that this process may use, within its control group (version 2).

#pragma once

#include <cstdint>
#include <filesystem>

namespace shardwright {

// `root` is where /proc and /sys are found.

// Those in its affinity mask, or fewer under a quota, which is rounded up.
int usable_cpus(const std::filesystem::path& root = "/");

// What it may still allocate. Cached files count as free.
int64_t available_host_bytes(const std::filesystem::path& root = "/");

}  // namespace shardwright
