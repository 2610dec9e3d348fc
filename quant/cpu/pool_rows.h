// The lookup kernel: sums rows whose addresses are already known. It sees no ids, shards or pooling
// rules; sharding/cpu/lookup_pipeline.h turns those into what is here.
//
// Every column of every bag, whatever the shard's width or the lane it falls in, is computed in
// fp32 as
//
//   sum = 0, biases = 0
//   for each row in order:  sum = fma(code, weight * scale, sum);  biases += weight * bias
//   result = (sum + biases) / divisor
//
// which is why a plan cannot change an answer.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "shardwright/core/row_format.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright {

// The kernel may read, and ignore, this much past the end of a row.
inline constexpr int64_t kRowOverreadBytes = 64;
// It reads this many addresses past a run's last, and this many slots past its last bag, to
// prefetch them. They may hold anything. With Zipf ids most rows are in cache, so it takes many to
// keep misses in flight: 32 was up to 13% slower on the grid of docs/performance.md, and 128 no
// faster.
inline constexpr int kRowLookahead = 96;
inline constexpr int kBagLookahead = 8;

struct BagSlot {
  std::byte* out;  // Where the row's column 0 goes. Null: nowhere.
  int32_t end;     // Its rows end here, and begin where the bag before it ends.
  float divisor;
};

// The running sums of a bag that is too long to pool in one go. Starts as zeros.
struct PartialBag {
  static constexpr int64_t kColumns = 128;

  std::array<float, kColumns> sums;
  std::array<float, kColumns> biases;
};

// Whether fp32 results bypass the cache, and what the addresses of their rows are multiples of.
enum class Streaming : uint8_t { kNone, kCacheLines, kQuads };
inline constexpr int64_t kQuadBytes = 4 * sizeof(float);

// Memory that will be needed after a run, and is prefetched during it. Any address will do.
struct Prefetch {
  uintptr_t address;
  int64_t step_bytes;
};

// Consecutive bags of one shape.
struct BagRun {
  const std::byte* const* rows;
  const float* weights;  // Beside `rows`, or null.
  // If null, each row is a bag of its own, without a weight. They go to `out`, and on from there.
  const BagSlot* bags;
  std::byte* out;
  int64_t out_stride_bytes;
  int32_t first_row;
  int32_t end_row;
  int32_t bag_count;
  DataType type;
  // kUInt8 is for single rows, and copies them as they are stored: zeros fill the stride.
  ScalarType output_type;
  int32_t column_begin;  // A multiple of PartialBag::kColumns.
  int32_t column_end;
  Streaming streaming;
  PartialBag* partial;  // If not null, the run's one bag continues from it and is saved to it.
  // Ignored if `bags` is null.
  Prefetch next_table;  // It takes a step with each row.
  Prefetch next_ids;    // It takes a step with each bag.
};

void pool_rows(std::span<const BagRun> runs);

}  // namespace shardwright
