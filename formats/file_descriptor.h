// What InputFile and OutputFile share: an owned descriptor, and the meaning of errno.

#pragma once

#include <filesystem>
#include <string_view>
#include <utility>

namespace shardwright {

// Closes its descriptor. A negative one means none.
class FileDescriptor {
 public:
  explicit FileDescriptor(int descriptor = -1) : descriptor_(descriptor) {}
  FileDescriptor(FileDescriptor&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~FileDescriptor();

  int get() const { return descriptor_; }
  explicit operator bool() const { return descriptor_ >= 0; }

 private:
  int descriptor_;
};

// Throws "cannot <verb> '<path>': <what errno says>". A fault of the path, such as a missing folder
// or permission, is kInvalidInput. A fault of the machine, such as a full disk, is kUnavailable.
[[noreturn]] void fail_with_errno(std::string_view verb, const std::filesystem::path& path);

}  // namespace shardwright
