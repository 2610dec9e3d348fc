#pragma once

#include <condition_variable>
#include <mutex>

namespace shardwright {

// A lock that several threads may hold. GCC 14's std::counting_semaphore can miss a wake-up and
// hang (its bug 104928).
class Semaphore {
 public:
  explicit Semaphore(int holders) : free_(holders) {}

  void lock() {
    std::unique_lock lock(mutex_);
    freed_.wait(lock, [&] { return free_ > 0; });
    --free_;
  }

  void unlock() {
    const std::lock_guard lock(mutex_);
    ++free_;
    freed_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  int free_;
};

}  // namespace shardwright
