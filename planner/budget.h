// A count of work, which stands in for the clock so that results repeat.

#pragma once

#include "shardwright/core/interrupt.h"

namespace shardwright::planning {

// One unit is about one step of an inner loop: pricing a width, or weighing one rank for a shard.
class Budget {
 public:
  explicit Budget(double units) : total_(units) { check_interrupt(); }

  void spend(double units) {
    spent_ += units;
    if (spent_ < next_check_) return;
    next_check_ = spent_ + kUnitsBetweenChecks;
    check_interrupt();
  }
  bool exhausted() const { return spent_ >= total_; }
  double spent() const { return spent_; }
  double left() const { return total_ - spent_; }

 private:
  static constexpr double kUnitsBetweenChecks = 1e6;  // A few milliseconds.

  double total_;
  double spent_ = 0;
  double next_check_ = kUnitsBetweenChecks;
};

}  // namespace shardwright::planning
