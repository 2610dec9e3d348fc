// A count of work, which stands in for the clock so that results repeat.

#pragma once

namespace shardwright::planning {

// One unit is about one step of an inner loop: pricing a width, or weighing one rank for a shard.
class Budget {
 public:
  explicit Budget(double units) : total_(units) {}

  void spend(double units) { spent_ += units; }
  bool exhausted() const { return spent_ >= total_; }
  double spent() const { return spent_; }
  double left() const { return total_ - spent_; }

 private:
  double total_;
  double spent_ = 0;
};

}  // namespace shardwright::planning
