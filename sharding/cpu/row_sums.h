// Sums of response rows, done by the lookup kernel, to which they are rows of a table.

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardwright/quant/cpu/pool_rows.h"

namespace shardwright {

// For one thread. kRowOverreadBytes after each row must be readable.
class RowSums {
 public:
  void start(DataType from, ScalarType to, int64_t columns) {
    form_ = {.type = from, .output_type = to, .column_end = static_cast<int32_t>(columns)};
  }

  void add_term(const std::byte* row) { rows_.push_back(row); }

  // Of the terms since the last one. It is only certain to be written after flush().
  void end_sum(std::byte* out, float divisor) {
    sums_.push_back({out, static_cast<int32_t>(rows_.size()), divisor});
    if (rows_.size() + sums_.size() >= kWindow) flush();
  }

  void flush();

  // Each row of `from` is a sum by itself, and goes to that row of `to`. Nothing may await flush().
  void convert(const TensorView& from, const MutableTensorView& to);

 private:
  static constexpr size_t kWindow = 1024;

  void pool(BagRun run);

  BagRun form_ = {};
  std::vector<const std::byte*> rows_;
  std::vector<BagSlot> sums_;
};

}  // namespace shardwright
