// How unevenly a table's ids fall on its rows, as Zipf's law: the k-th most popular row is read in
// proportion to k^-exponent. At 0 all rows are alike.

#pragma once

#include <cstdint>
#include <span>
#include <unordered_set>
#include <vector>

#include "shardwright/core/tensor_view.h"

namespace shardwright {

// How many different rows that many draws reach, roughly and quickly.
double distinct_rows(double draws, double rows, double exponent);

// Of a warm row cache (core/cache_set.h) with room for that share of the rows.
double expected_hit_rate(double cached_share, double rows, double exponent);

// After `ids` ids of a feature, `distinct` different ones had come.
struct DistinctCount {
  int64_t ids = 0;
  int64_t distinct = 0;
};

// Follows how the number of different ids grows, up to a limit that bounds its memory.
class DistinctIds {
 public:
  static constexpr int64_t kMostDistinct = int64_t{1} << 18;

  // An int32 or int64 vector on the host. -1 is no id.
  void add(const TensorView& ids);
  // At each doubling, and at the end.
  std::vector<DistinctCount> growth() const;

 private:
  std::unordered_set<int64_t> seen_;
  DistinctCount now_;
  std::vector<DistinctCount> doublings_;
};

// The exponent at which a table of `rows` would grow so. `growth` is not empty.
double fit_zipf_exponent(std::span<const DistinctCount> growth, int64_t rows);

}  // namespace shardwright
