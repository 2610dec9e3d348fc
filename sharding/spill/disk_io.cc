#include "shardwright/sharding/spill/disk_io.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <utility>

#include <fmt/format.h>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// Each holds 2 MiB of buffers, which the kernel may still write to.
constexpr size_t kMostBusyQueues = 16;

// The same file whatever its name is by now, or -1. Some file systems refuse only the first read.
int open_direct(const OpenFile& file) {
  const int descriptor = ::open(fmt::format("/proc/self/fd/{}", file.descriptor()).c_str(),
                                O_RDONLY | O_CLOEXEC | O_DIRECT);
  alignas(kDiskPageBytes) std::array<std::byte, kDiskPageBytes> page;
  if (descriptor < 0 || pread(descriptor, page.data(), page.size(), 0) > 0) return descriptor;
  close(descriptor);
  return -1;
}

// For what cannot be destroyed safely.
template <typename T>
void abandon(std::unique_ptr<T> owned) {
  static_cast<void>(owned.release());  // NOLINT(bugprone-unused-return-value)
}

}  // namespace

// A child must not use its parent's rings, and lacks its threads.
DiskIo::DiskIo(const FileOptions& options)
    : reader_(options.disk_reader),
      read_timeout_(options.read_timeout),
      fork_handler_([this] { abandon(std::exchange(queues_, std::make_unique<Queues>())); }) {
  if (read_timeout_.count() <= 0 || read_timeout_ > std::chrono::days(1)) {
    refuse("read_timeout is {} ms, but must be above 0 and at most a day", read_timeout_.count());
  }
  if (reader_ == DiskReader::kIoUring && !make_uring_queue()) reader_ = DiskReader::kPread;
}

DiskIo::~DiskIo() {
  constexpr auto kPatience = std::chrono::seconds(1);
  const Deadline until = Deadline::clock::now() + kPatience;
  std::vector<ReadQueue::Result> results;
  for (std::unique_ptr<ReadQueue>& queue : queues_->busy) {
    try {
      while (queue->under_way() > 0 && Deadline::clock::now() < until)
        queue->exchange(results, until);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its reads stay under way.
    }
    if (queue->under_way() > 0) abandon(std::move(queue));
  }
  for (const auto& [file, descriptor] : descriptors_) {
    if (descriptor != file->descriptor()) close(descriptor);
  }
}

int DiskIo::open(const std::shared_ptr<const OpenFile>& file) {
  const auto [entry, is_new] = descriptors_.try_emplace(file);
  if (is_new) entry->second = open_direct(*file);
  if (entry->second < 0) {
    entry->second = file->descriptor();
    posix_fadvise(entry->second, 0, 0, POSIX_FADV_RANDOM);
    is_direct_ = false;
    reader_ = DiskReader::kPread;
  }
  return entry->second;
}

void DiskIo::reclaim() {
  std::vector<ReadQueue::Result> results;
  for (const std::unique_ptr<ReadQueue>& queue : queues_->busy) queue->exchange(results, {});
  const auto ended = std::ranges::partition(queues_->busy, &ReadQueue::under_way);
  std::ranges::move(ended, std::back_inserter(queues_->idle));
  queues_->busy.erase(ended.begin(), ended.end());
}

std::unique_ptr<ReadQueue> DiskIo::borrow() {
  const std::lock_guard lock(mutex_);
  reclaim();
  if (!queues_->idle.empty()) {
    std::unique_ptr<ReadQueue> queue = std::move(queues_->idle.back());
    queues_->idle.pop_back();
    return queue;
  }
  if (queues_->busy.size() >= kMostBusyQueues) {
    fail(ErrorKind::kUnavailable, "the disk has yet to answer {} earlier lookups",
         queues_->busy.size());
  }
  // One more ring can pass a limit on locked memory or on open files.
  if (reader_ == DiskReader::kIoUring) {
    if (std::unique_ptr<ReadQueue> queue = make_uring_queue()) return queue;
  }
  if (!queues_->threads) queues_->threads = start_pread_threads();
  return make_pread_queue(queues_->threads);
}

void DiskIo::give_back(std::unique_ptr<ReadQueue> queue) {
  const std::lock_guard lock(mutex_);
  (queue->under_way() > 0 ? queues_->busy : queues_->idle).push_back(std::move(queue));
}

}  // namespace shardwright
