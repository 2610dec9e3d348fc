#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

#include "shardwright/core/error.h"

namespace shardwright {

[[noreturn]] inline void refuse_reentry() {
  refuse(
      "a model in a process group cannot be called from within another call to it; the "
      "executor must not run other requests on a thread that waits for it");
}

// Serves threads in the order in which they ask. With std::mutex, one that makes call after call
// can keep another waiting for ever. A thread that holds it and asks again is refused.
class FairMutex {
 public:
  void lock() {
    std::unique_lock lock(mutex_);
    if (holder_ == std::this_thread::get_id()) {
      refuse_reentry();
    }
    const uint64_t ticket = next_ticket_++;
    if (served_ != ticket) {
      lock.unlock();
      const auto until = std::chrono::steady_clock::now() + kYielding;
      while (served_ != ticket && std::chrono::steady_clock::now() < until)
        std::this_thread::yield();
      lock.lock();
      passed_on_[ticket % passed_on_.size()].wait(lock, [&] { return served_ == ticket; });
    }
    holder_ = std::this_thread::get_id();
  }

  void unlock() {
    const std::lock_guard lock(mutex_);
    holder_ = {};
    passed_on_[++served_ % passed_on_.size()].notify_all();
  }

  // For its holder.
  bool has_waiters() {
    const std::lock_guard lock(mutex_);
    return next_ticket_ > served_ + 1;
  }

 private:
  // A turn is often over sooner than a sleeping thread could be woken.
  static constexpr std::chrono::microseconds kYielding{50};

  std::mutex mutex_;
  std::array<std::condition_variable, 16> passed_on_;  // By ticket, so that few are woken in vain.
  uint64_t next_ticket_ = 0;
  std::atomic<uint64_t> served_ = 0;  // Written under the mutex.
  std::thread::id holder_;
};

}  // namespace shardwright
