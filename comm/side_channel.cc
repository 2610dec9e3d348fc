#include "shardwright/comm/side_channel.h"

#include "shardwright/core/error.h"

namespace shardwright {

void SideChannel::exchange(std::span<const Bytes> send, std::span<const MutableBytes> receive,
                           Deadline /*deadline*/) {
  std::unique_lock lock(mutex_);
  waiting_ = {send, receive};
  changed_.wait(lock, [&] { return !waiting_ || is_closed_; });
  if (!waiting_) return;
  waiting_.reset();
  fail(ErrorKind::kUnavailable, "the reload was called off");
}

bool SideChannel::is_waiting() {
  const std::lock_guard lock(mutex_);
  return waiting_.has_value();
}

void SideChannel::carry(Round& round) {
  const std::lock_guard lock(mutex_);
  round.exchange("loading", waiting_->send, waiting_->receive);
  waiting_.reset();
  changed_.notify_all();
}

void SideChannel::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  changed_.notify_all();
}

}  // namespace shardwright
