// Seeded randomness that is the same on every platform, which <random>'s distributions are not.

#pragma once

#include <cstdint>

namespace shardwright {

// SplitMix64 (Steele, Lea and Flood, 2014). Seeding costs nothing, so each row can have its own.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  // An independent stream for each `key`. This one is left as it is.
  Random fork(uint64_t key) const { return Random(Random(state_ ^ Random(key).bits()).bits()); }

  uint64_t bits() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

  // Both ends included.
  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(bits() % (static_cast<uint64_t>(most - least) + 1));
  }

  // In [0, 1).
  double unit() { return static_cast<double>(bits() >> 11) * 0x1p-53; }

  bool chance(double probability) { return unit() < probability; }

 private:
  uint64_t state_;
};

}  // namespace shardwright
