// The row cache of a shard whose rows lie in pinned host memory. core/cache_set.h has the index and
// the eviction rule.
//
// A lookup reads a missed row straight from the host, and only logs it. FillCacheKernel takes the
// logged rows in afterwards, while no lookup runs (row_caches.h). Lookups race with each other for
// the hits and the log, which at worst loses one of either.

#pragma once

#include <cstdint>

#include "shardwright/quant/cuda/lookup_steps.h"

namespace shardwright::cuda {

// Or -1.
SHARDWRIGHT_BODY int find_way(const CacheSet* set, uint16_t tag) {
  int found = -1;
  SHARDWRIGHT_UNROLLED
  for (int half = 0; half < 2; ++half) {
    const Words<4> tags = load(reinterpret_cast<const Words<4>*>(set) + half);
    SHARDWRIGHT_UNROLLED
    for (int way = 0; way < kCacheWays / 2; ++way) {
      if (static_cast<uint16_t>(tags.word[way / 2] >> way % 2 * 16) == tag)
        found = half * kCacheWays / 2 + way;
    }
  }
  return found;
}

// Each entry is a row plus 1, or 0. A set's misses all go to one entry, whose thread alone changes
// that set.
SHARDWRIGHT_BODY int64_t* miss_log(RowCacheHeader* cache) {
  return reinterpret_cast<int64_t*>(cache + 1);
}

// One thread's view of a cache. Of the threads that read parts of a row, only one keeps the
// records.
class CacheReader {
 public:
  SHARDWRIGHT_BODY CacheReader(const ShardRows& shard, bool keeps_records)
      : shard_(shard), cache_(in_global_memory(shard.cache)), keeps_records_(keeps_records) {}

  // `row` counts from the shard's first.
  SHARDWRIGHT_BODY const std::byte* find(uint64_t row) {
    const CacheAddressing::Place place = cache_.addressing.place_of(row);
    CacheSet* const set = cache_.sets + place.set;
    const int way = find_way(set, place.tag);
    if (way < 0) {
      ++misses_;
      const uint32_t entry =
          static_cast<uint32_t>(place.set) % static_cast<uint32_t>(cache_.log_entries);
      if (keeps_records_) store(miss_log(shard_.cache) + entry, static_cast<int64_t>(row) + 1);
      return shard_.data + row * shard_.stride_bytes;
    }
    ++hits_;
    if (keeps_records_) {
      uint8_t& shared = in_any_memory(set->hits + way);
      if (const uint8_t hits = shared; hits < CacheSet::kMostHits) shared = hits + 1;
    }
    return cache_.slots + cache_.addressing.slot_of(place.set, way) * shard_.stride_bytes;
  }

  SHARDWRIGHT_BODY void finish() const {
    if (keeps_records_ && hits_ > 0) atomic_add(&shard_.cache->hits, hits_);
    if (keeps_records_ && misses_ > 0) atomic_add(&shard_.cache->misses, misses_);
  }

 private:
  const ShardRows& shard_;
  const RowCacheHeader& cache_;
  const bool keeps_records_;
  uint32_t hits_ = 0;
  uint32_t misses_ = 0;
};

SHARDWRIGHT_BODY void copy_to_slot(const ShardRows& shard, uint64_t row, uint64_t set, int way) {
  const RowCacheHeader& cache = in_global_memory(shard.cache);
  const std::byte* const from = shard.data + row * shard.stride_bytes;
  std::byte* const to = cache.slots + cache.addressing.slot_of(set, way) * shard.stride_bytes;
  for (uint32_t at = 0; at < shard.stride_bytes; at += sizeof(Words<4>))
    store_as(to + at, load_as<Words<4>>(from + at));
}

// Taking a row in reads it over PCIe once more. So unlike a CPU's cache, a full set takes only rows
// that have missed before.
template <typename Block>
SHARDWRIGHT_BODY void run_block(const FillCacheKernel& kernel, Block& block) {
  run_task(kernel.table, block, [&](const FillCacheTask& task, int64_t thread) {
    const ShardRows shard = task.shard;
    const RowCacheHeader& cache = in_global_memory(shard.cache);
    if (thread >= cache.log_entries) return;
    int64_t* const entry = miss_log(shard.cache) + thread;
    const int64_t row = in_global_memory(entry) - 1;
    if (row < 0) return;
    store(entry, int64_t{0});

    const CacheAddressing::Place place = cache.addressing.place_of(row);
    CacheSet& set = in_any_memory(cache.sets + place.set);
    const bool recurred = set.note_miss(place.tag, cache.addressing.tag_bits(shard.rows));
    const int way = set.choose_way(cache.addressing.ways_of(place.set, cache.slot_count), recurred);
    if (way >= 0 && (recurred || set.tags[way] == CacheSet::kEmpty)) {
      set.start_hits(way, recurred);
      set.tags[way] = place.tag;
      copy_to_slot(shard, row, place.set, way);
    }
  });
}

template <typename Block>
SHARDWRIGHT_BODY void run_block(const RefreshCacheKernel& kernel, Block& block) {
  block.step([&](int thread) {
    const int64_t index = block.index * kBlockThreads + thread;
    if (index >= kernel.count) return;
    const RowCacheHeader& cache = in_global_memory(kernel.shard.cache);
    const int64_t row = load(kernel.rows + index) - kernel.shard.first_row;
    const CacheAddressing::Place place = cache.addressing.place_of(row);
    const int way = find_way(cache.sets + place.set, place.tag);
    if (way >= 0) copy_to_slot(kernel.shard, row, place.set, way);
  });
}

}  // namespace shardwright::cuda
