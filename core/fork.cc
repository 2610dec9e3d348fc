#include "shardwright/core/fork.h"

#include <pthread.h>

#include <algorithm>
#include <thread>
#include <unordered_set>
#include <utility>

namespace shardwright {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_set<std::mutex*> mutexes;
  std::unordered_set<const std::function<void()>*> handlers;
};

// Never destroyed, since a model may outlive main().
Registry& registry();

// All or none, and again until it is all, so that no order among them is needed.
void before_fork() {
  Registry& all = registry();
  for (;; std::this_thread::yield()) {
    all.mutex.lock();
    const auto held = std::ranges::find_if_not(all.mutexes, &std::mutex::try_lock);
    if (held == all.mutexes.end()) return;
    std::for_each(all.mutexes.begin(), held, std::mem_fn(&std::mutex::unlock));
    all.mutex.unlock();
  }
}

void in_parent() {
  std::ranges::for_each(registry().mutexes, &std::mutex::unlock);
  registry().mutex.unlock();
}

void in_child() {
  for (const std::function<void()>* handler : registry().handlers) (*handler)();
  in_parent();
}

Registry& registry() {
  static Registry& all = *new Registry;
  [[maybe_unused]] static const int installed = pthread_atfork(before_fork, in_parent, in_child);
  return all;
}

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  const std::lock_guard lock(registry().mutex);
  registry().mutexes.insert(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::lock_guard lock(registry().mutex);
  registry().mutexes.erase(this);
}

ForkHandler::ForkHandler(std::function<void()> in_child) : in_child_(std::move(in_child)) {
  const std::lock_guard lock(registry().mutex);
  registry().handlers.insert(&in_child_);
}

ForkHandler::~ForkHandler() {
  const std::lock_guard lock(registry().mutex);
  registry().handlers.erase(&in_child_);
}

}  // namespace shardwright
