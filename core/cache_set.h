// The index and the eviction rule of a row cache, for CPUs and GPUs alike.
//
// The cache is set-associative: a row can lie only in one of the 16 ways of its set, and the set's
// index is one cache line. Within a set the rule is S3-FIFO's, without its queues. A new row has no
// hits, so it is the next to go unless it gets one. A row that missed a short while ago (a "ghost")
// starts with a hit. When every row has hits, all lose one.
//
// With room for equally many rows it hits as often as S3-FIFO does on Zipf ids, and its index takes
// only 4 bytes a row. tests/sharding/row_cache_test.cc compares the two.

#pragma once

#include <cstdint>

namespace shardwright {

inline constexpr int kCacheWays = 16;

// All zeros is an empty set.
struct alignas(16) CacheSet {
  static constexpr uint16_t kEmpty = 0;
  static constexpr uint16_t kFilling = 0xffff;  // Its next row is on its way in.
  static constexpr uint8_t kMostHits = 7;       // A hot row's lookups then write nothing.

  uint16_t tags[kCacheWays];
  uint8_t hits[kCacheWays];
  // The tags of the latest misses, the newest in the lowest bits. Fingerprints would let it keep
  // more, but their false matches cost a small cache two points of its hit rate.
  __uint128_t ghosts;

  // Notes a miss. Returns whether the row was a ghost.
  constexpr bool note_miss(uint16_t tag, int tag_bits) {
    const uint32_t mask = (1U << tag_bits) - 1;
    for (int shift = 0; shift + tag_bits <= 128; shift += tag_bits) {
      if ((static_cast<uint32_t>(ghosts >> shift) & mask) != tag) continue;
      ghosts ^= __uint128_t{tag} << shift;
      return true;
    }
    ghosts = ghosts << tag_bits | tag;
    return false;
  }

  // Which of the first `ways` a new row takes, or -1 for none. Only a row that has `recurred` does
  // not yield to another that is on its way in.
  constexpr int choose_way(int ways, bool recurred) const {
    int chosen = -1;
    for (int way = 0; way < ways; ++way) {
      if (tags[way] == kEmpty) return way;
      if (tags[way] == kFilling && recurred) continue;
      if (chosen < 0 || hits[way] < hits[chosen]) chosen = way;
    }
    return chosen >= 0 && tags[chosen] == kFilling ? -1 : chosen;
  }

  // Updates the hits for a new row in that way. The caller sets the tag.
  constexpr void start_hits(int way, bool recurred) {
    const bool all_had_hits = tags[way] != kEmpty && hits[way] > 0;
    for (uint8_t& count : hits) count = static_cast<uint8_t>(count - (all_had_hits && count > 0));
    hits[way] = recurred ? 1 : 0;
  }
};
static_assert(sizeof(CacheSet) == 64);

// Gives each row of a shard a set and a tag that no other row has both of. The tag is the row's
// quotient by the number of sets. The set is the remainder, turned by a hash of the quotient, so
// that neither neighbouring rows nor evenly spaced ones crowd into a few sets.
class CacheAddressing {
 public:
  static constexpr int64_t kMostRowsPerSet = 65'000;
  static constexpr int64_t kFewestSets = 2;
  static constexpr int64_t kMostSets = int64_t{1} << 31;

  struct Place {
    uint64_t set = 0;
    uint16_t tag = 0;
  };

  constexpr CacheAddressing() = default;
  constexpr explicit CacheAddressing(int64_t sets)
      : sets_(sets), reciprocal_(UINT64_MAX / sets_ + 1) {}

  constexpr uint64_t sets() const { return sets_; }

  // `row` counts from the shard's first.
  constexpr Place place_of(uint64_t row) const {
    const __uint128_t scaled = __uint128_t{row} * reciprocal_;
    const auto quotient = static_cast<uint32_t>(scaled >> 64);
    const auto rest =
        static_cast<uint64_t>(__uint128_t{static_cast<uint64_t>(scaled)} * sets_ >> 64);
    const uint32_t hash = quotient * 0x9e3779b9U;
    const uint64_t set = rest + (hash * sets_ >> 32);
    return {set >= sets_ ? set - sets_ : set, static_cast<uint16_t>(quotient + 1)};
  }

  // For a shard of that many rows. At least 8, so that a set has no more ghosts than ways.
  constexpr int tag_bits(uint64_t rows) const {
    int bits = 8;
    while (place_of(rows - 1).tag >> bits != 0) ++bits;
    return bits;
  }

  // Slots lie way by way, so a cache that gives up its last slots takes one way from each set.
  constexpr uint64_t slot_of(uint64_t set, int way) const { return way * sets_ + set; }
  // The ways that a set has among the first `slots`.
  constexpr int ways_of(uint64_t set, uint64_t slots) const {
    return static_cast<int>((slots + sets_ - 1 - set) / sets_);
  }

 private:
  uint64_t sets_ = 0;
  uint64_t reciprocal_ = 0;
};

}  // namespace shardwright
