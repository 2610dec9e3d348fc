// The time by which a thread's request must be answered. Work that can wait for long, such as a
// read from disk, gives up then.

#pragma once

#include <chrono>

namespace shardwright {

using Deadline = std::chrono::steady_clock::time_point;

// Deadline::max() outside any scope.
Deadline current_deadline();

// While it lives, this thread's deadline is at most `deadline`.
class DeadlineScope {
 public:
  explicit DeadlineScope(Deadline deadline);
  ~DeadlineScope();
  DeadlineScope(const DeadlineScope&) = delete;
  DeadlineScope& operator=(const DeadlineScope&) = delete;

 private:
  const Deadline outer_;
};

}  // namespace shardwright
