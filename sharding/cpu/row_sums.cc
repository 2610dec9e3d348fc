#include "shardwright/sharding/cpu/row_sums.h"

#include <algorithm>
#include <utility>

#include "shardwright/quant/cpu/row_addresses.h"

namespace shardwright {

void RowSums::flush() {
  if (sums_.empty()) return;
  BagRun run = form_;
  run.bag_count = static_cast<int32_t>(sums_.size());
  sums_.resize(sums_.size() + kBagLookahead, sums_.back());
  run.bags = sums_.data();
  pool(run);
  sums_.clear();
}

void RowSums::convert(const TensorView& from, const MutableTensorView& to) {
  const int64_t step_bytes = from.strides[0] * element_bytes(from.type);
  for (int64_t first = 0; first < from.rows(); first += kWindow) {
    rows_.resize(std::min<int64_t>(kWindow, from.rows() - first));
    const std::byte* next = from.at(first);
    for (const std::byte*& row : rows_) row = std::exchange(next, next + step_bytes);
    BagRun run = form_;
    run.out = to.at(first);
    run.out_stride_bytes = to.strides[0] * element_bytes(to.type);
    run.bag_count = static_cast<int32_t>(rows_.size());
    pool(run);
  }
}

void RowSums::pool(BagRun run) {
  run.end_row = static_cast<int32_t>(rows_.size());
  rows_.resize(rows_.size() + kRowLookahead, zero_row());
  run.rows = rows_.data();
  pool_rows(std::span(&run, 1));
  rows_.clear();
}

}  // namespace shardwright
