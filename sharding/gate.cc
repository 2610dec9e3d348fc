#include "shardwright/sharding/gate.h"

#include <memory>
#include <utility>

namespace shardwright {
namespace {

thread_local const Gate::Pass* innermost_pass = nullptr;

}  // namespace

Gate::Pass::Pass(Gate& gate) : gate_(gate), outer_(std::exchange(innermost_pass, this)) {
  for (const Pass* pass = outer_; pass != nullptr; pass = pass->outer_) {
    is_nested_ |= &pass->gate_ == &gate;
  }
  if (is_nested_) return;
  const uint64_t mark = gate.arrived_.fetch_add(kReader) & kMarks;
  if (mark == 0) return;
  std::unique_lock lock(gate.sleep_);
  gate.changed_.wait(lock, [&] { return (gate.arrived_ & kMarks) != mark; });
}

Gate::Pass::~Pass() {
  innermost_pass = outer_;
  if (is_nested_) return;
  gate_.left_ += kReader;
  if ((gate_.arrived_ & kMarks) != 0) gate_.wake();
}

Gate::Closure::Closure(Gate& gate) : gate_(gate), writing_(gate.writer_) {
  gate.mark_ ^= kMarks;
  const uint64_t admitted = gate.arrived_.fetch_add(gate.mark_);
  std::unique_lock lock(gate.sleep_);
  gate.changed_.wait(lock, [&] { return gate.left_ == admitted; });
  lock.unlock();
  changing_ = std::unique_lock<std::mutex>(gate.change_);
}

Gate::Closure::~Closure() {
  gate_.arrived_ &= ~kMarks;
  gate_.wake();
}

void Gate::reset() {
  arrived_ = 0;
  left_ = 0;
  std::construct_at(&writer_);
  std::construct_at(&sleep_);
  std::construct_at(&changed_);
}

void Gate::wake() {
  const std::lock_guard lock(sleep_);
  changed_.notify_all();
}

}  // namespace shardwright
