#include "shardwright/core/process_limits.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "shardwright/core/arithmetic.h"

namespace shardwright {
namespace {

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

// That of this process's control group, and of each above it.
std::vector<std::filesystem::path> cgroup_folders(const std::filesystem::path& root) {
  std::vector<std::filesystem::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with("0::/")) continue;
    for (std::filesystem::path group = line.substr(4);; group = group.parent_path()) {
      folders.push_back(root / "sys/fs/cgroup" / group);
      if (group.empty()) break;
    }
  }
  return folders;
}

}  // namespace

int usable_cpus(const std::filesystem::path& root) {
  cpu_set_t mask;
  int64_t cpus = std::max(1U, std::thread::hardware_concurrency());
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) cpus = CPU_COUNT(&mask);
  for (const std::filesystem::path& folder : cgroup_folders(root)) {
    int64_t quota_us = 0;
    int64_t period_us = 0;
    std::ifstream file(folder / "cpu.max");
    if (file >> quota_us >> period_us && quota_us > 0 && period_us > 0) {
      cpus = std::min(cpus, ceil_div(quota_us, period_us));
    }
  }
  return static_cast<int>(cpus);
}

int64_t available_host_bytes(const std::filesystem::path& root) {
  const std::optional<int64_t> kib = read_number(root / "proc/meminfo", "MemAvailable:");
  int64_t room = kib ? *kib * 1024 : kUnlimited;
  for (const std::filesystem::path& folder : cgroup_folders(root)) {
    if (const auto limit = read_number(folder / "memory.max")) {
      room = std::min(room, *limit - read_number(folder / "memory.stat", "anon ").value_or(0));
    }
  }
  return std::max<int64_t>(room, 0);
}

}  // namespace shardwright
