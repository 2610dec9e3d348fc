// The snapshots of one model that are alive. A change waits until there are none.
//
// Requests go on meanwhile, because the snapshots' holders need theirs answered. That is why a pin
// is not a read lock.

#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <set>

#include "shardwright/core/fork.h"

namespace shardwright {

// Any thread may call. A forked child starts with no pins.
class Pins : public std::enable_shared_from_this<Pins> {
 public:
  using Clock = std::chrono::steady_clock;

  // The pin lasts as long as the result. Waits for a change that is under way.
  std::shared_ptr<const void> pin();

  // For a change in one process, one at a time. Waits for the pins that are alive, and keeps new
  // ones waiting until it is destroyed.
  class Exclusion {
   public:
    Exclusion(Pins& pins, std::chrono::milliseconds timeout);
    Exclusion(const Exclusion&) = delete;
    Exclusion& operator=(const Exclusion&) = delete;
    ~Exclusion() { pins_.set_excluded(false); }

   private:
    Pins& pins_;
  };

  // In a group, a pin's holder needs the other ranks to take their turns, so no rank may block on
  // another's pins. Instead a change is put off while any rank has a pin that a batch has used.
  void mark_used();
  bool are_used() const;
  // Makes new pins wait briefly, so that overlapping ones cannot put a change off for ever.
  void delay_new_pins(bool delays);

  // Throws once a change has waited for that long.
  static void check_timeout(Clock::time_point start, std::chrono::milliseconds timeout);

 private:
  void set_excluded(bool is_excluded);
  void reset();

  mutable ForkSafeMutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  std::set<uint64_t> live_;  // By serial number.
  uint64_t next_ = 0;
  uint64_t used_below_ = 0;
  bool is_excluded_ = false;
  Clock::time_point delayed_until_;
  const ForkHandler fork_handler_{[this] { reset(); }};
};

}  // namespace shardwright
