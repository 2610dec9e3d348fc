// One block of host memory, cut into a region for each rank and reused from round to round.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/core/device.h"
#include "shardwright/quant/cpu/pool_rows.h"

namespace shardwright {

class RankBuffers {
 public:
  // Gives region i size_of(i) bytes, on a cache line of its own. What they held is lost.
  template <typename SizeOf>
  void lay_out(size_t count, const SizeOf& size_of) {
    int64_t total = kRowOverreadBytes;  // The lookup kernel adds responses up.
    for (size_t i = 0; i < count; ++i) total += round_up(size_of(i), kCacheLineBytes);
    if (total > capacity_) {
      capacity_ = 0;
      memory_.reset();
      // Pages that are never touched cost nothing, and sizes creep up with the batches.
      memory_ = host_device().allocate(total + total / 4);
      capacity_ = total + total / 4;
    }
    regions_.resize(count);
    std::byte* next = memory_.get();
    for (size_t i = 0; i < count; ++i) {
      regions_[i] = {next, static_cast<size_t>(size_of(i))};
      next += round_up(size_of(i), kCacheLineBytes);
    }
  }

  std::span<std::byte> operator[](size_t i) const { return regions_[i]; }
  int64_t capacity_bytes() const { return capacity_; }

 private:
  Memory memory_;
  int64_t capacity_ = 0;
  std::vector<std::span<std::byte>> regions_;
};

}  // namespace shardwright
