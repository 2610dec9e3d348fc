// When a call to one rank is sent to a second replica too.

#pragma once

#include <algorithm>
#include <cstdint>
#include <mutex>

#include "shardwright/server/runtime/options.h"

namespace shardwright::server {

// The delay is reckoned as TCP's retransmission timeout is. A budget keeps hedging from adding much
// load when every replica is slow. Any thread may call.
class Hedging {
 public:
  Clock::duration delay() const {
    const std::lock_guard lock(mutex_);
    return std::max<Clock::duration>(mean_ + 4 * deviation_, std::chrono::milliseconds(2));
  }

  void count_answer(Clock::duration latency) {
    const std::lock_guard lock(mutex_);
    deviation_ += (std::chrono::abs(latency - mean_) - deviation_) / 4;
    mean_ += (latency - mean_) / 8;
    credit_ = std::min(credit_ + 1, kMostCredit);
  }

  // Returns false if the budget is spent.
  bool try_hedge() {
    const std::lock_guard lock(mutex_);
    if (credit_ < kAnswersPerHedge) return false;
    credit_ -= kAnswersPerHedge;
    ++hedges_;
    return true;
  }

  int64_t hedges() const {
    const std::lock_guard lock(mutex_);
    return hedges_;
  }

 private:
  static constexpr int kAnswersPerHedge = 10;
  static constexpr int kMostCredit = 100 * kAnswersPerHedge;

  mutable std::mutex mutex_;
  Clock::duration mean_ = {};
  Clock::duration deviation_ = {};
  int credit_ = kMostCredit;
  int64_t hedges_ = 0;
};

}  // namespace shardwright::server
