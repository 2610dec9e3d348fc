#include "shardwright/core/phase_fair_mutex.h"

#include <memory>
#include <utility>

namespace shardwright {
namespace {

thread_local const PhaseFairMutex::ReadLock* innermost_lock = nullptr;

}  // namespace

PhaseFairMutex::ReadLock::ReadLock(PhaseFairMutex& mutex)
    : mutex_(mutex), outer_(std::exchange(innermost_lock, this)) {
  for (const ReadLock* held = outer_; held != nullptr; held = held->outer_) {
    is_nested_ |= &held->mutex_ == &mutex;
  }
  if (is_nested_) return;
  const uint64_t mark = mutex.arrived_.fetch_add(kReader) & kMarks;
  if (mark == 0) return;
  std::unique_lock lock(mutex.sleep_);
  mutex.changed_.wait(lock, [&] { return (mutex.arrived_ & kMarks) != mark; });
}

PhaseFairMutex::ReadLock::~ReadLock() {
  innermost_lock = outer_;
  if (is_nested_) return;
  mutex_.left_ += kReader;
  if ((mutex_.arrived_ & kMarks) != 0) mutex_.wake();
}

PhaseFairMutex::WriteLock::WriteLock(PhaseFairMutex& mutex)
    : mutex_(mutex), writing_(mutex.writer_) {
  mutex.mark_ ^= kMarks;
  const uint64_t admitted = mutex.arrived_.fetch_add(mutex.mark_);
  std::unique_lock lock(mutex.sleep_);
  mutex.changed_.wait(lock, [&] { return mutex.left_ == admitted; });
  lock.unlock();
  changing_ = std::unique_lock<std::mutex>(mutex.change_);
}

PhaseFairMutex::WriteLock::~WriteLock() {
  mutex_.arrived_ &= ~kMarks;
  mutex_.wake();
}

void PhaseFairMutex::reset() {
  arrived_ = 0;
  left_ = 0;
  std::construct_at(&writer_);
  std::construct_at(&sleep_);
  std::construct_at(&changed_);
}

void PhaseFairMutex::wake() {
  const std::lock_guard lock(sleep_);
  changed_.notify_all();
}

}  // namespace shardwright
