#include "shardwright/sharding/spill/mapped_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <system_error>
#include <utility>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/error.h"

namespace shardwright {

// They form a list that the handler walks without a lock, so they are reused and never freed.
struct MappedFile::Registration {
  std::atomic<bool> is_taken = true;
  std::atomic<std::byte*> data = nullptr;
  std::atomic<int64_t> bytes = 0;
  std::atomic<bool> has_faulted = false;
  Registration* next = nullptr;
};

namespace {

using Registration = MappedFile::Registration;

std::atomic<Registration*> registrations = nullptr;
struct sigaction earlier_action;

void* map_zeros(void* at, int64_t bytes) {
  return mmap(at, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | (at == nullptr ? 0 : MAP_FIXED),
              -1, 0);
}

bool replace_by_zeros(const void* address) {
  for (Registration* each = registrations; each != nullptr; each = each->next) {
    std::byte* const data = each->data;
    const int64_t bytes = each->bytes;
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(data);
    if (data == nullptr || offset >= static_cast<uintptr_t>(bytes) || each->data != data) continue;
    each->has_faulted = true;
    return map_zeros(data, bytes) != MAP_FAILED;
  }
  return false;
}

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const bool is_mended = info->si_code > 0 && replace_by_zeros(info->si_addr);
  errno = saved_errno;
  if (is_mended) return;
  if ((earlier_action.sa_flags & SA_SIGINFO) != 0)
    return earlier_action.sa_sigaction(signal, info, context);
  sigaction(signal, &earlier_action, nullptr);
  raise(signal);
}

Registration& take_registration() {
  static std::once_flag installed;
  std::call_once(installed, [] {
    struct sigaction action{};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGBUS, &action, &earlier_action);
  });
  for (Registration* each = registrations; each != nullptr; each = each->next) {
    if (!each->is_taken.exchange(true)) return *each;
  }
  auto* const added = new Registration{.next = registrations};
  while (!registrations.compare_exchange_weak(added->next, added)) {
  }
  return *added;
}

}  // namespace

MappedFile::MappedFile(std::shared_ptr<const OpenFile> file)
    : file_(std::move(file)),
      bytes_(round_up(file_->size_bytes(), getpagesize()) + getpagesize()),
      registration_(take_registration()) {
  void* const room = map_zeros(nullptr, bytes_);
  if (room == MAP_FAILED || mmap(room, file_->size_bytes(), PROT_READ, MAP_SHARED | MAP_FIXED,
                                 file_->descriptor(), 0) == MAP_FAILED) {
    const int error = errno;
    if (room != MAP_FAILED) munmap(room, bytes_);
    registration_.is_taken = false;
    fail(ErrorKind::kUnavailable, "cannot map {}: {}", file_->origin(),
         std::generic_category().message(error));
  }
  data_ = static_cast<std::byte*>(room);
  madvise(data_, bytes_, MADV_RANDOM);
  registration_.has_faulted = false;
  registration_.bytes = bytes_;
  registration_.data = data_;
}

MappedFile::~MappedFile() {
  registration_.data = nullptr;
  munmap(data_, bytes_);
  registration_.is_taken = false;
}

void MappedFile::prefetch(const std::byte* first, int64_t bytes) {
  const uintptr_t skipped = reinterpret_cast<uintptr_t>(first) % getpagesize();
  madvise(const_cast<std::byte*>(first - skipped), bytes + skipped, MADV_WILLNEED);
}

void MappedFile::require_intact() const {
  file_->require_unchanged();
  if (!registration_.has_faulted) return;
  fail(ErrorKind::kUnavailable, "the system could not read a page of {}", file_->origin());
}

}  // namespace shardwright
