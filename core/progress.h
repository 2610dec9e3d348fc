#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <utility>

namespace shardwright {

// Told how far a long job has come, in units of its own. It is called from any of the job's
// threads, one at a time.
using ProgressCallback = std::function<void(int64_t done, int64_t total)>;

// Adds up the work of several threads for a callback, which may be empty.
class ProgressCounter {
 public:
  ProgressCounter(ProgressCallback callback, int64_t total)
      : callback_(std::move(callback)), total_(total) {}

  void add(int64_t work) {
    if (!callback_) return;
    const std::lock_guard lock(mutex_);
    callback_(done_ += work, total_);
  }

 private:
  const ProgressCallback callback_;
  const int64_t total_;
  std::mutex mutex_;
  int64_t done_ = 0;
};

}  // namespace shardwright
