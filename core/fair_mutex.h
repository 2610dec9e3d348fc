#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

#include "shardwright/core/error.h"

namespace shardwright {

// Serves threads in the order in which they ask. With std::mutex, one that makes call after call
// can keep another waiting for ever. A thread that holds it and asks again is refused.
class FairMutex {
 public:
  void lock() {
    std::unique_lock lock(mutex_);
    if (holder_ == std::this_thread::get_id()) {
      refuse(
          "a model in a process group cannot be called from within another call to it; the "
          "executor must not run other requests on a thread that waits for it");
    }
    const uint64_t ticket = next_ticket_++;
    passed_on_.wait(lock, [&] { return served_ == ticket; });
    holder_ = std::this_thread::get_id();
  }

  void unlock() {
    const std::lock_guard lock(mutex_);
    holder_ = {};
    ++served_;
    passed_on_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable passed_on_;
  uint64_t next_ticket_ = 0;
  uint64_t served_ = 0;
  std::thread::id holder_;
};

}  // namespace shardwright
