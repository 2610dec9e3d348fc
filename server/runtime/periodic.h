// A thread that repeats one step.

#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include "shardwright/server/runtime/options.h"

namespace shardwright::server {

// Declare it after all that the step uses. Dropping it waits for a step that is under way.
class Periodic {
 public:
  // The first step comes at once. A step must not throw.
  void start(Clock::duration interval, std::function<void()> step) {
    thread_ = std::jthread([this, interval, step = std::move(step)](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        step();
        std::unique_lock lock(mutex_);
        woken_.wait_for(lock, stop, interval, [&] { return std::exchange(is_woken_, false); });
      }
    });
  }

  // Asks for the next step at once. Any thread may call.
  void wake() {
    const std::lock_guard lock(mutex_);
    is_woken_ = true;
    woken_.notify_one();
  }

  void stop() { thread_ = {}; }

 private:
  std::mutex mutex_;
  std::condition_variable_any woken_;
  bool is_woken_ = false;
  std::jthread thread_;
};

}  // namespace shardwright::server
