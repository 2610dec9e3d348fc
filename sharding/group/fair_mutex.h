#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace shardwright {

// Serves threads in the order in which they ask. With std::mutex, one that makes call after call
// can keep another waiting for ever.
class FairMutex {
 public:
  void lock() {
    std::unique_lock lock(mutex_);
    const uint64_t ticket = next_ticket_++;
    passed_on_.wait(lock, [&] { return served_ == ticket; });
  }

  void unlock() {
    const std::lock_guard lock(mutex_);
    ++served_;
    passed_on_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable passed_on_;
  uint64_t next_ticket_ = 0;
  uint64_t served_ = 0;
};

}  // namespace shardwright
