// Integer arithmetic on sizes. Arguments are never negative.

#pragma once

#include <cstdint>
#include <limits>

namespace shardwright {

// What a saturating operation gives on overflow, and the capacity of a rank without a limit.
inline constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0 ? 1 : 0); }

constexpr int64_t saturating_add(int64_t a, int64_t b) {
  return a > kUnlimited - b ? kUnlimited : a + b;
}

constexpr int64_t saturating_mul(int64_t a, int64_t b) {
  int64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? kUnlimited : product;
}

constexpr int64_t round_up(int64_t a, int64_t multiple) {
  return saturating_mul(ceil_div(a, multiple), multiple);
}

// Where part `index` begins when `total` is cut into `parts` nearly equal ones, larger first.
constexpr int64_t even_cut(int64_t total, int64_t parts, int64_t index) {
  const int64_t extra = total % parts;
  return total / parts * index + (index < extra ? index : extra);
}

constexpr bool within(int64_t value, int64_t limit) { return value >= 0 && value <= limit; }

}  // namespace shardwright
