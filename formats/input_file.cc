#include "shardwright/formats/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "shardwright/core/error.h"
#include "shardwright/core/text.h"

namespace shardwright {
namespace {

using std::string_view_literals::operator""sv;

struct stat status_of(const FileDescriptor& descriptor, const std::filesystem::path& path) {
  struct stat status{};
  if (!descriptor || fstat(descriptor.get(), &status) != 0) fail_with_errno("read", path);
  if (S_ISDIR(status.st_mode)) refuse("{} is a folder, not a file", in_quotes(path.native()));
  return status;
}

std::pair<int64_t, int64_t> time_modified(const struct stat& status) {
  return {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

}  // namespace

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  const struct stat status = status_of(descriptor_, path_);
  if (!S_ISREG(status.st_mode)) {
    refuse("{} is a pipe or a device, but tensors can only be read from a regular file",
           in_quotes(path_.native()));
  }
  inode_ = status.st_ino;
  size_bytes_ = status.st_size;
  modified_ = time_modified(status);
}

void InputFile::close_between_reads() {
  reopened_ = std::filesystem::absolute(path_);
  descriptor_ = FileDescriptor();
}

std::string InputFile::origin() const { return in_quotes(path_.native()); }

FileDescriptor InputFile::open_again() const {
  FileDescriptor own(descriptor_ ? fcntl(descriptor_.get(), F_DUPFD_CLOEXEC, 0)
                                 : open(reopened_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (status_of(own, path_).st_ino != inode_) refuse("{} was replaced while being read", origin());
  return own;
}

InputFile InputFile::reopen() const {
  InputFile copy;
  copy.path_ = path_;
  copy.descriptor_ = open_again();
  copy.inode_ = inode_;
  copy.size_bytes_ = size_bytes_;
  copy.modified_ = modified_;
  return copy;
}

void InputFile::require_unchanged() const {
  descriptor_ ? check_status(descriptor_, false) : check_status(open_again(), false);
}

void InputFile::read_at(int64_t offset, std::span<std::byte> out) const {
  const FileDescriptor own = descriptor_ ? FileDescriptor() : open_again();
  const FileDescriptor& descriptor = descriptor_ ? descriptor_ : own;
  while (!out.empty()) {
    const ssize_t count = pread(descriptor.get(), out.data(), out.size(), offset);
    if (count == 0) break;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno("read", path_);
    out = out.subspan(count);
    offset += count;
  }
  check_status(descriptor, !out.empty());
}

void InputFile::check_status(const FileDescriptor& descriptor, bool has_ended_early) const {
  const struct stat status = status_of(descriptor, path_);
  if (has_ended_early || status.st_size < size_bytes_) {
    refuse("{} was truncated while being read: it had {} bytes, and now has {}", origin(),
           size_bytes_, status.st_size);
  }
  if (status.st_size != size_bytes_ || time_modified(status) != modified_) {
    refuse("{} was changed while being read; replace a file that is in use by renaming over it",
           origin());
  }
}

std::string InputFile::read_text(int64_t offset, int64_t most_bytes) const {
  std::string text(std::clamp<int64_t>(size_bytes_ - offset, 0, most_bytes), '\0');
  read_at(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string read_whole_file(const std::filesystem::path& path, int64_t limit_bytes) {
  const FileDescriptor descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  const int64_t stated_bytes = status_of(descriptor, path).st_size;
  std::string text;
  if (stated_bytes <= limit_bytes) text.reserve(stated_bytes);
  std::array<char, 16384> chunk{};
  while (true) {
    const ssize_t count = read(descriptor.get(), chunk.data(), chunk.size());
    if (count == 0) return text;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno("read", path);
    if (std::max(stated_bytes, std::ssize(text) + count) > limit_bytes) {
      const std::string_view kind =
          recognize_file(text.empty() ? std::string(chunk.data(), count) : text);
      refuse("{} exceeds the limit of {}{}{}", in_quotes(path.native()), format_bytes(limit_bytes),
             kind.empty() ? "" : ", and looks like ", kind);
    }
    text.append(chunk.data(), count);
  }
}

// A little-endian 64-bit length below 2^32, and then a JSON object. No text has four NULs there.
bool starts_like_safetensors(std::string_view start) {
  return start.size() > 8 && start.substr(4, 5) == "\0\0\0\0{"sv;
}

std::string_view recognize_file(std::string_view start) {
  constexpr std::string_view kTorchSave =
      "a torch.save file or another zip or pickle; save the tensors with "
      "safetensors.torch.save_file";
  constexpr std::array<std::array<std::string_view, 2>, 10> kSignatures = {{
      {"PK\x03\x04", kTorchSave},
      {"\x80\x02", kTorchSave},
      {"\x80\x04", kTorchSave},
      {"\x80\x05", kTorchSave},
      {"\x1f\x8b", "a gzip archive; unpack it first"},
      {"\x28\xb5\x2f\xfd", "a zstd archive; unpack it first"},
      {"\x93NUMPY", "a NumPy array; save the tensors with safetensors.numpy.save_file"},
      {"\x89HDF", "an HDF5 file"},
      {"GGUF", "a GGUF file"},
      {"version https://git-lfs", "a Git LFS pointer; fetch the file with 'git lfs pull'"},
  }};
  if (starts_like_safetensors(start)) return "a safetensors file";
  for (const auto& [signature, kind] : kSignatures) {
    if (start.starts_with(signature)) return kind;
  }
  return {};
}

}  // namespace shardwright
