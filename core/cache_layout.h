// What a spilled shard's cache_bytes hold. The planner, the validator and the stores all use it.

#pragma once

#include <cstdint>

#include "shardwright/core/model.h"
#include "shardwright/core/plan.h"

namespace shardwright {

// Rows on disk are read and checked in pages of the file. It suits O_DIRECT on any device.
inline constexpr int64_t kDiskPageBytes = 4096;

// The sets (core/cache_set.h) come first. Each part starts on a cache line.
struct CacheLayout {
  int64_t sets = 0;
  int64_t slots = 0;
  // On disk, a uint32 checksum for each page. On a GPU, a line of counters and an int64 miss log.
  int64_t records_offset = 0;
  int64_t records = 0;
  int64_t slots_offset = 0;
};

class CacheSizes {
 public:
  // `block` has rows, and `spill` is not kNone.
  CacheSizes(const TableConfig& table, const Block& block, int64_t row_alignment, Spill spill);

  int64_t least_bytes() const { return bytes_for(0); }
  // For that many slots, or the fewest that the shard needs.
  int64_t bytes_for(int64_t slots) const;
  // `cache_bytes` is at least least_bytes().
  CacheLayout layout(int64_t cache_bytes) const;

 private:
  int64_t stride_bytes_;
  int64_t least_slots_;
  int64_t most_slots_;
  int64_t records_;
  int64_t record_bytes_;
};

}  // namespace shardwright
