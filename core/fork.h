// Keeps state usable in a child that is forked while other threads are at work. The child has none
// of those threads, so a lock that one of them held would never be released.

#pragma once

#include <functional>
#include <mutex>

namespace shardwright {

// fork() waits until no thread holds any of these. So one may be held only briefly, and never while
// waiting for another thread, which could be the one that forks.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();
  ForkSafeMutex(const ForkSafeMutex&) = delete;
  ForkSafeMutex& operator=(const ForkSafeMutex&) = delete;
};

// While it lives, each child starts by calling `in_child`, which must not make or destroy either of
// these classes. Declare it after the members that it uses.
class ForkHandler {
 public:
  explicit ForkHandler(std::function<void()> in_child);
  ~ForkHandler();
  ForkHandler(const ForkHandler&) = delete;
  ForkHandler& operator=(const ForkHandler&) = delete;

 private:
  const std::function<void()> in_child_;
};

}  // namespace shardwright
