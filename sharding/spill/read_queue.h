// Reads from files that are under way together, each into a buffer of the queue's own.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "shardwright/core/cache_layout.h"
#include "shardwright/core/deadline.h"
#include "shardwright/core/device.h"

namespace shardwright {

// For one thread at a time. It must not be destroyed while it has reads under way.
class ReadQueue {
 public:
  static constexpr int kDepth = 256;
  static constexpr int64_t kBufferBytes = 2 * kDiskPageBytes;

  struct Read {
    int descriptor = -1;
    int64_t offset = 0;  // This and the next are whole pages.
    int64_t bytes = 0;
    int buffer = 0;  // Below kDepth, and not that of another read under way.
  };
  struct Result {
    int buffer = 0;
    int64_t bytes = 0;  // Or minus an errno.
  };

  virtual ~ReadQueue() = default;

  std::byte* buffer(int index) const { return buffers_.get() + index * kBufferBytes; }
  int under_way() const { return under_way_; }

  // The read starts with the next exchange().
  void add(const Read& read) {
    queue(read);
    ++under_way_;
  }

  // Starts what was added, and replaces `results` by those of the reads that have ended. If there
  // are none, it waits for one until `until`, which may have passed.
  void exchange(std::vector<Result>& results, Deadline until) {
    results.clear();
    submit_and_collect(results, until);
    under_way_ -= static_cast<int>(results.size());
  }

 private:
  virtual void queue(const Read& read) = 0;
  virtual void submit_and_collect(std::vector<Result>& results, Deadline until) = 0;

  // One huge page, which is aligned as O_DIRECT needs and quick for the kernel to pin.
  const Memory buffers_ = host_device().allocate(kDepth * kBufferBytes);
  int under_way_ = 0;
};

// Null if the system forbids io_uring, or has one from before Linux 5.11.
std::unique_ptr<ReadQueue> make_uring_queue();

// Threads that call pread for any number of queues. They end when the last queue has been dropped.
class PreadThreads;
std::shared_ptr<PreadThreads> start_pread_threads();
std::unique_ptr<ReadQueue> make_pread_queue(std::shared_ptr<PreadThreads> threads);

}  // namespace shardwright
