// Chooses a small table to bring into the cache while the lookup before it is pooled.
//
// A batch that has more ids than a table has rows touches much of it. Fetching those rows one by
// one makes the kernel wait for each, whereas the whole table arrives in order at little cost.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "shardwright/sharding/store/shard_store.h"

namespace shardwright {

// A table above this size outgrows the TLB, and a core's share of the last cache.
inline constexpr int64_t kLargeTableBytes = int64_t{3} << 20;

// Pooling fewer ids than this is over too soon to fetch anything else meanwhile.
inline constexpr int64_t kLeastPrefetchingIds = 256;

struct LookupSize {
  const ShardStore* store = nullptr;
  int64_t bags = 0;
  int64_t ids = 0;

  bool is_long() const { return ids >= kLeastPrefetchingIds && ids > 4 * bags; }
};

// For BagLookup::upcoming of lookup `index`, of `count` that run in order. size_of(i) gives each
// one's LookupSize, and is called about twice for each in all.
template <typename SizeOf>
std::span<const std::byte> upcoming_rows(size_t index, size_t count, const SizeOf& size_of) {
  if (!size_of(index).is_long()) return {};
  while (++index < count) {
    const LookupSize next = size_of(index);
    if (!next.is_long()) continue;
    const std::span<const std::byte> rows = next.store->contiguous_rows();
    if (std::ssize(rows) > kLargeTableBytes || next.ids < next.store->shape().rows) break;
    return rows;
  }
  return {};
}

}  // namespace shardwright
