#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <utility>

namespace shardwright {

// Told how far a long job has come. It is called from any of the job's threads, one at a time.
using ProgressCallback = std::function<void(int64_t done_bytes, int64_t total_bytes)>;

// Adds up the work of several threads for a callback, which may be empty.
class ProgressCounter {
 public:
  ProgressCounter(ProgressCallback callback, int64_t total_bytes)
      : callback_(std::move(callback)), total_bytes_(total_bytes) {}

  void add(int64_t bytes) {
    if (!callback_) return;
    const std::lock_guard lock(mutex_);
    callback_(done_bytes_ += bytes, total_bytes_);
  }

 private:
  const ProgressCallback callback_;
  const int64_t total_bytes_;
  std::mutex mutex_;
  int64_t done_bytes_ = 0;
};

}  // namespace shardwright
