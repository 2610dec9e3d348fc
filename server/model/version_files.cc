#include "shardwright/server/model/version_files.h"

#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <map>

#include <fmt/format.h>

#include "shardwright/core/error.h"
#include "shardwright/formats/package_json.h"

namespace shardwright::server {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPlanFile = "plan.json";

// Empty if there is no such file.
Stamp stamp_of(const fs::path& path) {
  struct stat file{};
  if (stat(path.c_str(), &file) != 0) return "";
  return fmt::format("{} {} {} {}.{}", file.st_ino, file.st_mode, file.st_size, file.st_mtim.tv_sec,
                     file.st_mtim.tv_nsec);
}

std::optional<int64_t> number_in(const std::string& name) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), number);
  if (error != std::errc() || *end != 0 || name.starts_with('-')) return std::nullopt;
  return number;
}

// In the order of their names.
std::vector<fs::path> entries_of(const fs::path& folder, std::error_code& error) {
  std::vector<fs::path> entries;
  for (fs::directory_iterator entry(folder, error); !error && entry != end(entry);
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  std::ranges::sort(entries);
  return entries;
}

void list_updates(const fs::path& folder, VersionFiles& version) {
  const auto complain = [&](const fs::path& path, std::string_view why) {
    version.updates_problem = fmt::format("{} {}", printable(path.native()), why);
  };
  std::error_code error;
  std::multimap<int64_t, fs::path> numbered;
  for (const fs::path& path : entries_of(folder, error)) {
    if (path.extension() != ".safetensors" || path.filename().native().starts_with('.')) continue;
    if (const int64_t number = number_in(path.stem()).value_or(0); number > 0) {
      numbered.emplace(number, path);
    } else {
      complain(path, "is ignored; updates are 1.safetensors, 2.safetensors and so on");
    }
  }
  version.has_gap = true;  // Unless the loop below ends.
  if (error && error != std::errc::no_such_file_or_directory)
    return complain(folder, "cannot be read: " + error.message());
  for (const auto& [number, path] : numbered) {
    const int64_t next = std::ssize(version.updates) + 1;
    if (number != next)
      return complain(path, fmt::format("waits for update {}, which is missing", next));
    if (numbered.count(number) > 1) return complain(path, "has the same number as another update");
    version.updates.push_back({path, stamp_of(path)});
  }
  version.has_gap = false;
}

VersionFiles describe_folder(int64_t number, const fs::path& folder) {
  VersionFiles version{number, folder / kPackageTablesFile};
  for (const std::string_view name : {kPackageTablesFile, kPlanFile, kPackageManifestFile,
                                      kPackageDenseFile, kPackageExampleFile}) {
    const Stamp stamp = stamp_of(folder / name);
    version.stamp += stamp + ";";
    if (stamp.empty() || name == kPackageTablesFile) continue;
    name == kPlanFile ? version.plan = folder / name : version.package = folder;
  }
  list_updates(folder / "updates", version);
  std::error_code none;
  for (const fs::path& path : entries_of(folder / "warmup", none)) {
    if (!path.filename().native().starts_with('.')) version.warmup_inputs.push_back(path);
  }
  return version;
}

}  // namespace

std::vector<VersionFiles> list_versions(const fs::path& path) {
  std::error_code error;
  if (is_package(path)) return {describe_folder(1, path)};
  if (!fs::is_directory(path, error) && !error) return {{.tables = path, .stamp = stamp_of(path)}};

  std::map<int64_t, VersionFiles> versions;
  for (const fs::path& folder : entries_of(path, error)) {
    const std::optional<int64_t> number = number_in(folder.filename());
    if (std::error_code gone; !number || !fs::is_directory(folder, gone)) continue;
    const auto [entry, is_new] = versions.try_emplace(*number, describe_folder(*number, folder));
    if (is_new) continue;
    entry->second.problem =
        fmt::format("{} has the same number as another folder", printable(folder.native()));
    entry->second.stamp += "twice";
  }
  if (error) refuse("cannot read {}: {}", printable(path.native()), error.message());
  if (versions.empty()) {
    refuse("{} is no package, and has no numbered folder such as {}", printable(path.native()),
           printable((path / "1").native()));
  }
  std::vector<VersionFiles> listed;
  bool follows_package = false;
  for (auto& [number, version] : versions) {
    // A package that is being copied looks like this for a while, and would give other outputs.
    if (follows_package && !version.package) {
      version.problem =
          fmt::format("{} has no {}, but an earlier version is a package",
                      printable(version.tables.parent_path().native()), kPackageManifestFile);
      version.stamp += "partial";
    }
    follows_package |= version.package.has_value();
    listed.push_back(std::move(version));
  }
  std::ranges::reverse(listed);
  return listed;
}

}  // namespace shardwright::server
