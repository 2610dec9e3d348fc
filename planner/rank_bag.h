// A set of ranks with constant-time changes, kept as a list to draw from.

#pragma once

#include <vector>

namespace shardwright::planning {

class RankBag {
 public:
  explicit RankBag(int world_size) : places_(world_size, -1) {}

  const std::vector<int>& ranks() const { return ranks_; }

  void set(int rank, bool present) {
    int& place = places_[rank];
    if (present == (place >= 0)) return;
    if (present) {
      place = static_cast<int>(ranks_.size());
      ranks_.push_back(rank);
      return;
    }
    places_[ranks_.back()] = place;
    ranks_[place] = ranks_.back();
    ranks_.pop_back();
    place = -1;
  }

 private:
  std::vector<int> ranks_;
  std::vector<int> places_;  // By rank: its index in `ranks_`, or -1.
};

}  // namespace shardwright::planning
