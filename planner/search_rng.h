// The random choices of the search. The seed is fixed, so plans repeat.

#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardwright/core/random.h"

namespace shardwright::planning {

class SearchRng : public Random {
 public:
  SearchRng() : Random(0) {}

  // Without a division, which would be a good part of a step's time. `count` is below 2^32.
  size_t below(size_t count) { return ((bits() >> 32) * count) >> 32; }

  template <typename T>
  const T& pick(const std::vector<T>& values) {
    return values[below(values.size())];
  }

  // Close to -log2 of a uniform number. The maths library's last digits differ between platforms.
  double exponential() {
    const uint64_t value = bits();
    return std::countl_zero(value) + static_cast<double>(value & 0xffff) * 0x1p-16;
  }
};

}  // namespace shardwright::planning
