// Where Shardwright's threads come from. A server may supply its own.

#pragma once

#include <cstdint>
#include <memory>

namespace shardwright {

// A reference to a callable that takes a task's index. It does not own or copy the callable.
class TaskRef {
 public:
  template <typename Body>
  TaskRef(const Body& body)  // NOLINT(google-explicit-constructor): stands in for the callable.
      : body_(&body), call_([](const void* erased, int64_t index) {
          (*static_cast<const Body*>(erased))(index);
        }) {}

  void operator()(int64_t index) const { call_(body_, index); }

 private:
  const void* body_;
  void (*call_)(const void*, int64_t);
};

class Executor {
 public:
  virtual ~Executor() = default;

  // The most tasks that can run at once, counting the caller's thread.
  virtual int concurrency() const = 0;

  // Runs task(0) to task(count - 1), in any order on any threads, and returns when all have ended.
  // If any throw, one of the exceptions reaches the caller, and tasks not yet begun may be dropped.
  // Must take calls from several threads at once. A task needs 128 KiB of stack.
  virtual void parallel_for(int64_t count, TaskRef task) = 0;
};

// The default executor. `threads` counts the caller; 0 means one for each CPU that this process may
// use. Workers start on first use and sleep when idle. A call never waits for a busy worker. Of
// several exceptions, that of the lowest index wins. It keeps working in a forked child.
std::shared_ptr<Executor> make_thread_pool(int threads);

}  // namespace shardwright
