#include "shardwright/core/cache_layout.h"

#include <algorithm>

#include "shardwright/core/cache_set.h"

namespace shardwright {
namespace {

constexpr int64_t kSetBytes = sizeof(CacheSet);

// A GPU's cache takes in at most this many rows after each call.
constexpr int64_t kMostLoggedMisses = 16'384;
constexpr int64_t kRowsPerLoggedMiss = 32;

// Whole rows are read, in any form of checkpoint. A split one has three tensors, each of which may
// begin and end inside a page.
int64_t most_pages(const TableConfig& table, int64_t rows) {
  const int64_t row_bytes = checkpoint_row_bytes(table.type(), table.embedding_dim);
  return saturating_mul(rows, row_bytes) / kDiskPageBytes + 6;
}

}  // namespace

CacheSizes::CacheSizes(const TableConfig& table, const Block& block, int64_t row_alignment,
                       Spill spill)
    : stride_bytes_(round_up(row_bytes(table.type(), block.columns), row_alignment)),
      least_slots_(kCacheWays * std::max(ceil_div(block.rows, CacheAddressing::kMostRowsPerSet),
                                         CacheAddressing::kFewestSets)),
      most_slots_(std::clamp(2 * block.rows, least_slots_,
                             std::max(least_slots_, kCacheWays * CacheAddressing::kMostSets))) {
  if (spill == Spill::kDisk) {
    records_ = most_pages(table, block.rows);
    record_bytes_ = round_up(records_ * int64_t{sizeof(uint32_t)}, kCacheLineBytes);
  } else {
    records_ = std::min(ceil_div(block.rows, kRowsPerLoggedMiss), kMostLoggedMisses);
    record_bytes_ =
        kCacheLineBytes + round_up(records_ * int64_t{sizeof(int64_t)}, kCacheLineBytes);
  }
}

int64_t CacheSizes::bytes_for(int64_t slots) const {
  slots = std::clamp(slots, least_slots_, most_slots_);
  return ceil_div(slots, kCacheWays) * kSetBytes + record_bytes_ +
         round_up(slots * stride_bytes_, kCacheLineBytes);
}

CacheLayout CacheSizes::layout(int64_t cache_bytes) const {
  const int64_t room = cache_bytes / kCacheLineBytes * kCacheLineBytes - record_bytes_;
  const int64_t full_set_bytes = kSetBytes + kCacheWays * stride_bytes_;
  const int64_t left = std::max<int64_t>(room % full_set_bytes - kSetBytes, 0);
  const int64_t slots =
      std::min(room / full_set_bytes * kCacheWays + left / stride_bytes_, most_slots_);
  const int64_t sets = ceil_div(slots, kCacheWays);
  return {sets, slots, sets * kSetBytes, records_, sets * kSetBytes + record_bytes_};
}

}  // namespace shardwright
