// Reading files. Nothing is mapped here, so a file that shrinks gives an error rather than SIGBUS.

#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "shardwright/core/weight_source.h"
#include "shardwright/formats/file_descriptor.h"

namespace shardwright {

// A regular file as it was when opened: renaming another over it changes nothing, and writing to it
// makes further reads fail. May be read from several threads at once.
class InputFile final : public OpenFile {
 public:
  explicit InputFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::string origin() const override;
  int descriptor() const override { return descriptor_.get(); }
  int64_t size_bytes() const override { return size_bytes_; }
  void require_unchanged() const override;

  // For a reader of more files than a process may hold open. Renaming another over it then makes
  // further reads fail too.
  void close_between_reads();
  // The same file, held open.
  InputFile reopen() const;

  // The range must lie within size_bytes().
  void read_at(int64_t offset, std::span<std::byte> out) const;
  // As read_at(), but stops at the end of the file.
  std::string read_text(int64_t offset, int64_t most_bytes) const;

 private:
  InputFile() = default;

  FileDescriptor open_again() const;
  void check_status(const FileDescriptor& descriptor, bool has_ended_early) const;

  std::filesystem::path path_;
  FileDescriptor descriptor_;
  std::filesystem::path reopened_;  // Absolute. Empty while the file is held open.
  uint64_t inode_ = 0;
  int64_t size_bytes_ = 0;
  std::pair<int64_t, int64_t> modified_;  // Seconds and nanoseconds.
};

// All of a file or a pipe. One longer than `limit_bytes` is refused, a file without being read.
std::string read_whole_file(const std::filesystem::path& path, int64_t limit_bytes);

// Whether a file that starts with these bytes is a safetensors file, whole or not.
bool starts_like_safetensors(std::string_view start);

// What a file that starts with these bytes is, such as "a gzip archive; unpack it first", if it is
// something that people pass by mistake. Otherwise empty.
std::string_view recognize_file(std::string_view start);

}  // namespace shardwright
