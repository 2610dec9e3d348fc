#pragma once

#include <cmath>
#include <cstdint>

#include "shardwright/core/random.h"

namespace shardwright {

// Draws the k-th most popular of `count` ids exactly in proportion to k^-exponent, which is not 1.
// The ids are scattered over a table of `rows`.
class Zipf {
 public:
  Zipf(int64_t count, double exponent, int64_t rows)
      : exponent_(exponent),
        rows_(rows),
        low_(integral(0.5)),
        high_(integral(static_cast<double>(count) + 0.5)) {}
  Zipf(int64_t rows, double exponent) : Zipf(rows, exponent, rows) {}

  // By rejection from the continuous law, which gives each rank at least its due.
  int64_t draw(Random& random) const {
    constexpr __uint128_t kPrime = 11'400'714'819'323'198'549U;
    while (true) {
      const double at = std::lerp(low_, high_, random.unit());
      const double rank = std::round(std::pow(at * (1 - exponent_), 1 / (1 - exponent_)));
      if (at >= integral(rank + 0.5) - std::pow(rank, -exponent_))
        return static_cast<int64_t>(static_cast<uint64_t>(rank) * kPrime % rows_);
    }
  }

 private:
  double integral(double x) const { return std::pow(x, 1 - exponent_) / (1 - exponent_); }

  double exponent_;
  uint64_t rows_;
  double low_;
  double high_;
};

}  // namespace shardwright
