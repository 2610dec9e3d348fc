// Lets many readers use weights at once, and a writer change them in between.

#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "shardwright/core/fork.h"

namespace shardwright {

// Neither side can starve the other: a writer waits only for the readers that are inside, and a
// reader for one writer at most. std::shared_mutex promises neither. While it is open, a reader
// pays two atomic additions. In a forked child it is open, and nobody is inside.
class PhaseFairMutex {
 public:
  // A reader's stay. A thread that is inside may enter again, as it does if its executor runs
  // another request while it waits.
  class ReadLock {
   public:
    explicit ReadLock(PhaseFairMutex& mutex);
    ReadLock(const ReadLock&) = delete;
    ReadLock& operator=(const ReadLock&) = delete;
    ~ReadLock();

   private:
    PhaseFairMutex& mutex_;
    const ReadLock* const outer_;  // On this thread.
    bool is_nested_ = false;
  };

  // A writer's. The thread must not be inside.
  class WriteLock {
   public:
    explicit WriteLock(PhaseFairMutex& mutex);
    WriteLock(const WriteLock&) = delete;
    WriteLock& operator=(const WriteLock&) = delete;
    ~WriteLock();

   private:
    PhaseFairMutex& mutex_;
    const std::lock_guard<std::mutex> writing_;
    std::unique_lock<std::mutex> changing_;
  };

 private:
  // Readers are counted in steps of kReader. Below that, `arrived_` has the mark of the writer that
  // has closed the mutex. Marks alternate, so a reader can tell that its writer has gone.
  static constexpr uint64_t kReader = 4;
  static constexpr uint64_t kMarks = kReader - 1;

  void wake();
  void reset();

  std::atomic<uint64_t> arrived_ = 0;
  std::atomic<uint64_t> left_ = 0;
  std::mutex writer_;
  uint64_t mark_ = 1;  // Guarded by writer_.
  std::mutex sleep_;
  std::condition_variable changed_;
  ForkSafeMutex change_;  // Held once the readers have left, so that no child has half a change.
  const ForkHandler fork_handler_{[this] { reset(); }};
};

}  // namespace shardwright
