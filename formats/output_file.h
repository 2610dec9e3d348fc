// Writing a file so that it appears whole or not at all.

#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

#include "shardwright/formats/file_descriptor.h"

namespace shardwright {

// Bytes go to a nameless file beside the target, which commit() flushes to disk and renames into
// place. Until then an earlier file is intact, and neither an error nor a kill leaves anything
// behind. (Where the file system has no nameless files, a kill leaves a hidden .shardwright-*.tmp.)
//
// A symbolic link is followed, and an earlier file's permissions are kept. A pipe, a terminal or
// /dev/stdout gets its bytes at commit().
//
// A path that cannot be written is kInvalidInput; a full disk is kUnavailable. Only write_at() may
// be called from several threads at once.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  // Claims room for the file's final size, so that a full disk shows before the work is done.
  void reserve(int64_t size_bytes);

  // Continues from the previous write().
  void write(std::string_view text);
  void write_at(int64_t offset, std::span<const std::byte> bytes);

  // The last call.
  void commit();

 private:
  void open_stream(FileDescriptor stream);
  void open_draft(const std::filesystem::path& folder, int mode);
  void copy_to_stream();
  void rename_into_place();

  std::filesystem::path path_;        // As given.
  std::filesystem::path target_;      // What the draft is renamed to; empty for a stream.
  std::filesystem::path draft_path_;  // Empty while the draft has no name.
  FileDescriptor draft_;
  FileDescriptor stream_;  // What the draft is copied to.
  int64_t position_ = 0;
};

void write_text_file(const std::filesystem::path& path, std::string_view text);

// Refuses an `output` that is the same file as `input`, under whatever name.
void require_different_files(const std::filesystem::path& output,
                             const std::filesystem::path& input);

}  // namespace shardwright
