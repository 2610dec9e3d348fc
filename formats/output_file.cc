#include "shardwright/formats/output_file.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include "shardwright/core/error.h"
#include "shardwright/core/interrupt.h"
#include "shardwright/core/text.h"

namespace shardwright {
namespace {

namespace fs = std::filesystem;

constexpr int kMostLinks = 40;  // As in the kernel.
constexpr size_t kCopyChunkBytes = size_t{1} << 20;
constexpr const char* kOwnDescriptors = "/proc/self/fd/";

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

// 1 for /proc/self/fd/1 or /dev/fd/1.
std::optional<int> own_descriptor(const fs::path& path) {
  std::error_code ignored;
  if (!fs::equivalent(folder_of(path), kOwnDescriptors, ignored)) return std::nullopt;
  const std::string name = path.filename();
  int descriptor = -1;
  std::from_chars(name.data(), name.data() + name.size(), descriptor);
  return descriptor;
}

// The end of a chain of links, which need not exist. A descriptor of this process ends the chain.
fs::path follow_links(fs::path path) {
  for (int links = 0; links < kMostLinks && !own_descriptor(path); ++links) {
    std::error_code not_a_link;
    const fs::path next = fs::read_symlink(path, not_a_link);
    if (not_a_link) break;
    path = folder_of(path) / next;
  }
  return path;
}

// Offers new names in `folder` to `create` until one is free. Empty, with errno set, on failure.
template <typename Create>
fs::path claim_name(const fs::path& folder, const Create& create) {
  static std::atomic<uint64_t> serial = 0;
  while (true) {
    fs::path name = folder / (".shardwright-" + std::to_string(getpid()) + "-" +
                              std::to_string(serial++) + ".tmp");
    if (create(name)) return name;
    if (errno != EEXIST) return {};
  }
}

}  // namespace

OutputFile::OutputFile(fs::path path) : path_(std::move(path)) {
  if (path_.empty()) refuse("the name of the output file is empty");
  const fs::path target = follow_links(path_);
  if (const std::optional<int> descriptor = own_descriptor(target)) {
    // Opening it anew would lose its position in a file that the shell redirected it to.
    open_stream(FileDescriptor(fcntl(*descriptor, F_DUPFD_CLOEXEC, 0)));
    return;
  }
  struct stat earlier{};
  const bool exists = stat(target.c_str(), &earlier) == 0;
  if (!exists && errno != ENOENT) fail_with_errno("write", path_);
  if (exists && !S_ISREG(earlier.st_mode)) {
    open_stream(FileDescriptor(open(target.c_str(), O_WRONLY | O_CLOEXEC | O_NOCTTY)));
    return;
  }
  if (exists && access(target.c_str(), W_OK) != 0) fail_with_errno("write", path_);
  if (std::error_code ignored; !fs::exists(folder_of(target), ignored)) {
    refuse("cannot write {}: the folder {} does not exist", in_quotes(path_.native()),
           in_quotes(folder_of(target).native()));
  }
  target_ = fs::absolute(target);
  open_draft(target_.parent_path(), exists ? 0600 : 0666);
  if (exists) fchmod(draft_.get(), earlier.st_mode & 0777);  // Not every file system has modes.
}

OutputFile::~OutputFile() {
  if (!draft_path_.empty()) unlink(draft_path_.c_str());
}

void OutputFile::open_stream(FileDescriptor stream) {
  struct stat status{};
  if (!stream || fstat(stream.get(), &status) != 0) fail_with_errno("write", path_);
  if ((fcntl(stream.get(), F_GETFL) & O_ACCMODE) == O_RDONLY) {
    fail(ErrorKind::kUnavailable, "cannot write {}: it is closed", in_quotes(path_.native()));
  }
  if (S_ISCHR(status.st_mode) && lseek(stream.get(), 0, SEEK_CUR) == 0) {
    draft_ = std::move(stream);  // /dev/null and its kin take bytes in any order.
    return;
  }
  stream_ = std::move(stream);
  const char* folder = std::getenv("TMPDIR");
  open_draft(folder != nullptr && access(folder, W_OK) == 0 ? folder : "/tmp", 0600);
}

void OutputFile::open_draft(const fs::path& folder, int mode) {
  if (access(kOwnDescriptors, F_OK) == 0) {  // The only way to give a nameless file a name.
    draft_ = FileDescriptor(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, mode));
    if (draft_) return;
  }
  draft_path_ = claim_name(folder, [&](const fs::path& name) {
    draft_ = FileDescriptor(open(name.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode));
    return static_cast<bool>(draft_);
  });
  if (!draft_) fail_with_errno("write", path_);
}

void OutputFile::reserve(int64_t size_bytes) {
  if (size_bytes == 0 || fallocate(draft_.get(), 0, 0, size_bytes) == 0) return;
  // Any other error means that room cannot be claimed here in advance.
  if (errno == ENOSPC || errno == EDQUOT || errno == EFBIG) fail_with_errno("write", path_);
}

void OutputFile::write(std::string_view text) {
  write_at(position_, std::as_bytes(std::span(text)));
  position_ += std::ssize(text);
}

void OutputFile::write_at(int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(draft_.get(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_with_errno("write", path_);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void OutputFile::commit() {
  if (stream_) copy_to_stream();
  if (!target_.empty()) rename_into_place();
  draft_ = FileDescriptor();
  stream_ = FileDescriptor();
}

void OutputFile::copy_to_stream() {
  std::vector<char> chunk(kCopyChunkBytes);
  for (int64_t offset = 0;;) {
    ssize_t count = pread(draft_.get(), chunk.data(), chunk.size(), offset);
    if (count == 0) return;
    if (count > 0) count = ::write(stream_.get(), chunk.data(), count);
    if (count >= 0) {
      offset += count;
    } else if (errno == EAGAIN) {  // The caller made its end of a pipe non-blocking.
      pollfd writable{.fd = stream_.get(), .events = POLLOUT};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      fail_with_errno("write", path_);
    }
  }
}

void OutputFile::rename_into_place() {
  if (fsync(draft_.get()) != 0 && errno != EINVAL) fail_with_errno("write", path_);
  check_interrupt();
  if (draft_path_.empty()) {
    const std::string draft = kOwnDescriptors + std::to_string(draft_.get());
    draft_path_ = claim_name(target_.parent_path(), [&](const fs::path& name) {
      return linkat(AT_FDCWD, draft.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
    });
  }
  if (draft_path_.empty() || std::rename(draft_path_.c_str(), target_.c_str()) != 0) {
    fail_with_errno("write", path_);
  }
  draft_path_.clear();
  // The file is in place; this only helps the new name to outlast a power cut.
  const FileDescriptor folder(open(target_.parent_path().c_str(), O_RDONLY | O_CLOEXEC));
  if (folder) fsync(folder.get());
}

void write_text_file(const fs::path& path, std::string_view text) {
  OutputFile file(path);
  file.write(text);
  file.commit();
}

void require_different_files(const fs::path& output, const fs::path& input) {
  std::error_code ignored;
  if (fs::is_regular_file(output, ignored) && fs::equivalent(output, input, ignored)) {
    refuse("the output {} is also the input {}; choose another name, so that the input is kept",
           in_quotes(output.native()), in_quotes(input.native()));
  }
}

}  // namespace shardwright
