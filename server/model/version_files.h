// What lies under the served path at one moment. No file is opened.

#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace shardwright::server {

// It changes whenever a file is written, replaced or removed.
using Stamp = std::string;

struct UpdateEntry {
  std::filesystem::path path;
  Stamp stamp;

  bool operator==(const UpdateEntry&) const = default;
};

struct VersionFiles {
  int64_t number = 1;
  std::filesystem::path tables;
  std::optional<std::filesystem::path> package;
  std::optional<std::filesystem::path> plan;
  Stamp stamp;          // Of all these.
  std::string problem;  // Why it cannot be loaded, if the names alone show that.

  std::vector<std::filesystem::path> warmup_inputs;  // In the order of their names.

  std::vector<UpdateEntry> updates;  // 1, 2, and so on, up to the first gap.
  std::string updates_problem;       // Why some file of the folder is not among them.
  bool has_gap = false;              // If so, that file is an update.
};

// The highest number first. A checkpoint or a package is version 1. Throws if there is none.
std::vector<VersionFiles> list_versions(const std::filesystem::path& path);

}  // namespace shardwright::server
