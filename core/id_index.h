// An id map as it lies beside each shard, and how an id is found in it. CPUs and GPUs run this
// code.
//
//   IdIndexHeader   the rule for an id that is not stored, and the count of those
//   int64 []        the segments' first rows, and then the table's rows
//   IdBucket []     a hash table of every id that has a row of its own
//
// It holds no pointers, so it can be copied to another rank or a GPU as it is. It takes 21.3 bytes
// for each row, and most ids are found in the first cache line that is read.

#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/device.h"
#include "shardwright/core/id_map.h"
#include "shardwright/core/id_space.h"

namespace shardwright {

struct TableConfig;

inline constexpr int64_t kMostIndexedRows = INT32_MAX - 1;
inline constexpr int64_t kMostSortedSegments = 1024;  // As in TorchRec.

// A segment is the rows of one training shard of a sorted map, or of one bucket of a hashed map.
struct alignas(kCacheLineBytes) IdIndexHeader {
  IdMapKind kind = IdMapKind::kModulo;
  bool divides_ids = false;
  bool drops_misses = false;
  int64_t rows = 0;
  int64_t buckets = 0;  // Of the hash table.
  int64_t segments = 0;
  uint64_t ids_per_segment = 0;  // 0: ids are dealt out in turn.
  int64_t reserved_rows = 0;     // At the end of each segment, for misses.
  int64_t miss_row = kPrunedId;  // Of a keys map.
  int64_t first_free_row = 0;    // Likewise.

  // Lookups add to it, so it has a line to itself.
  alignas(kCacheLineBytes) uint64_t misses = 0;
};

struct alignas(kCacheLineBytes) IdBucket {
  static constexpr int kSlots = 5;
  static constexpr int kMeanIds = 3;  // Then one bucket in nine overflows.
  static constexpr int32_t kFree = -1;

  // An entry that no lookup reaches is kept for export, with hidden(row) as its row.
  static constexpr int32_t hidden(int32_t row) { return kFree - 1 - row; }

  // kFree if the id is not here. It has no branch on the id: all slots but the id's own give kFree,
  // which is all ones. GCC would branch for std::max, and would not unroll a loop.
  constexpr int32_t row_of(int64_t id) const {
    const auto at = [&](int slot) {
      return rows[slot] | rows[slot] >> 31 | -static_cast<int32_t>(ids[slot] != id);
    };
    static_assert(kSlots == 5);
    return at(0) & at(1) & at(2) & at(3) & at(4);
  }

  int64_t ids[kSlots] = {};
  int32_t rows[kSlots] = {kFree, kFree, kFree, kFree, kFree};
  int32_t has_overflowed = 0;  // Into the next bucket.
};
static_assert(sizeof(IdBucket) == kCacheLineBytes);

// MurmurHash3's last step.
constexpr uint64_t mix_bits(uint64_t value) {
  value = (value ^ value >> 33) * 0xff51afd7ed558ccd;
  value = (value ^ value >> 33) * 0xc4ceb9fe1a85ec53;
  return value ^ value >> 33;
}

// FBGEMM's hash: the XOR of the halves of MurmurHash3 x64-128, over the key and eight zero bytes.
constexpr uint64_t zch_hash(int64_t key) {
  const uint64_t block = std::rotl(static_cast<uint64_t>(key) * 0x87c37b91114253d5, 31);
  uint64_t a = 5 * std::rotl(block * 0x4cf5ad432745937f, 27) + 0x52dce729;
  uint64_t c = (5 * a + 0x38495ab5) ^ 16;
  a = (a ^ 16) + c;
  c = mix_bits(c + a);
  a = mix_bits(a) + c;
  return a ^ (c + a);
}

constexpr int64_t floor_mod(int64_t value, int64_t divisor) {
  const int64_t rest = value % divisor;
  return rest < 0 ? rest + divisor : rest;
}

// A view, in the memory of whatever device reads it.
struct IdIndex {
  IdIndexHeader* header = nullptr;
  int64_t* segment_rows = nullptr;
  IdBucket* buckets = nullptr;

  // `memory` is aligned to a cache line, and has id_index_bytes(table).
  static IdIndex at(std::byte* memory, const TableConfig& table);

  constexpr int64_t first_bucket_of(int64_t id) const {
    const uint64_t hash = mix_bits(static_cast<uint64_t>(id));
    return static_cast<int64_t>((hash >> 32) * static_cast<uint64_t>(header->buckets) >> 32);
  }
  constexpr int64_t bucket_after(int64_t bucket) const {
    return bucket + 1 == header->buckets ? 0 : bucket + 1;
  }

  // The row that is stored for the id, or kPrunedId. `bucket` is first_bucket_of(id).
  constexpr int64_t find(int64_t id, int64_t bucket) const {
    for (;; bucket = bucket_after(bucket)) {
      const int32_t row = buckets[bucket].row_of(id);
      if (row >= 0 || buckets[bucket].has_overflowed == 0) return row;
    }
  }

  // A hashed map with a limit refuses other ids. They reach a shard only under BadIds::kSkip.
  constexpr bool takes(int64_t id) const {
    if (header->kind != IdMapKind::kHashed || header->ids_per_segment == 0) return true;
    return id >= 0 && static_cast<uint64_t>(id) < header->ids_per_segment * header->segments;
  }

  constexpr int64_t segment_of(int64_t id) const {
    const auto bits = static_cast<uint64_t>(id);
    const auto segments = static_cast<uint64_t>(header->segments);
    if (segments == 1) return 0;
    if (header->ids_per_segment == 0) return floor_mod(id, header->segments);
    return static_cast<int64_t>(bits < header->ids_per_segment * segments
                                    ? bits / header->ids_per_segment
                                    : bits % segments);
  }

  // What a hashed map stores for the id.
  constexpr int64_t key_of(int64_t id) const {
    if (!header->divides_ids) return id;
    if (header->ids_per_segment != 0) return id % static_cast<int64_t>(header->ids_per_segment);
    return id / header->segments - (id % header->segments < 0 ? 1 : 0);
  }

  // The row of an id that is not stored, or kPrunedId.
  constexpr int64_t row_of_miss(int64_t id) const {
    if (header->kind == IdMapKind::kKeys) return header->miss_row;
    if (header->drops_misses) return kPrunedId;
    const int64_t segment = segment_of(id);
    const int64_t end = segment_rows[segment + 1];
    if (header->kind == IdMapKind::kSorted) return end - 1;
    const int64_t first =
        header->reserved_rows > 0 ? end - header->reserved_rows : segment_rows[segment];
    return first + static_cast<int64_t>(zch_hash(key_of(id)) % static_cast<uint64_t>(end - first));
  }
};

// 0 without an id map. Otherwise a multiple of the cache line.
int64_t id_index_bytes(const TableConfig& table);

// All that follows from the config. The segments of a sorted map are as if it had one.
void start_id_index(const TableConfig& table, const IdIndex& index);

// The ids that the table takes. It has an id map.
IdSpace raw_id_space(const TableConfig& table);

// Why the table's id map is not valid, or else empty.
std::string find_id_map_fault(const TableConfig& table);

}  // namespace shardwright
