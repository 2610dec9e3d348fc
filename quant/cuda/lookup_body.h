// The lookup kernel. A thread owns one 16-byte chunk of the stored row, for one bag: it reads that
// chunk of each of the bag's rows, keeps the chunk's sums in registers, and writes them to their
// final columns. Threads are dealt out chunk by chunk and then bag by bag, with no regard to warps,
// so no lane idles at any width. At INT8 and dim 28 a row is two chunks, and a warp has 16 bags:
//
//   thread    0                          1                   2                          3
//   bag       0                          0                   1                          1
//   reads     scale, bias, columns 0-11  columns 12-27       scale, bias, columns 0-11  ...
//
// The threads of a bag read the same ids, scales and biases, which the cache broadcasts. No sum is
// shared between threads, so each is in id order and a column's value cannot depend on the plan.

#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "shardwright/quant/cuda/operand_access.h"

namespace shardwright::cuda {

// A thread asks for this many rows before it waits for the first.
inline constexpr int kRowsInFlight = 4;

// One chunk's running sums.
template <DataType kType>
class ChunkSums {
 public:
  static constexpr int kBits = bits_per_value(kType);
  static constexpr int kBytes = chunk_bytes(kType);
  static constexpr int kColumns = kBytes * 8 / kBits;
  // Chunk 0 takes the scale and bias for this many codes. Their sums are never stored.
  static constexpr int kHeaderColumns = header_bytes(kType) * 8 / kBits;

  struct Row {
    Words<kBytes / 4> codes;
    uint32_t header;
  };

  SHARDWRIGHT_BODY static Row fetch(const std::byte* row, int chunk) {
    return {load_as<Words<kBytes / 4>>(row + int64_t{chunk} * kBytes),
            kHeaderColumns > 0 ? load_as<uint32_t>(row) : 0};
  }

  SHARDWRIGHT_BODY void add(const Row& row, float weight) {
    float scale = weight;
    if constexpr (kHeaderColumns > 0) {
      scale *= widen_fp16(row.header);
      biases_ += weight * widen_fp16(row.header >> 16);
    }
    SHARDWRIGHT_UNROLLED
    for (int c = 0; c < kColumns; ++c) {
      sums_[c] = fmaf(decode(row.codes.word[c * kBits / 32], c * kBits % 32), scale, sums_[c]);
    }
  }

  // Divides by `length`, unless that is 0.
  SHARDWRIGHT_BODY void write(const LookupTask& task, int64_t row, int chunk, float length) const {
    const Matrix out = task.out;
    const int columns = task.shard.columns;
    SHARDWRIGHT_UNROLLED
    for (int c = 0; c < kColumns; c += 4) {
      const int column = chunk * kColumns - kHeaderColumns + c;
      if (column < 0 || column >= columns) continue;
      Quad quad;
      SHARDWRIGHT_UNROLLED
      for (int i = 0; i < 4; ++i) quad.value[i] = sums_[c + i] + biases_;
      divide_for_mean(quad, length);
      store_quad(out, row, column, columns, quad);
    }
  }

 private:
  // Converting an integer to a float runs at a fraction of the arithmetic rate. So the code is left
  // where it is in the mantissa of a power of two, chosen so that the code's lowest bit is worth 1,
  // and the power is subtracted. That is exact.
  SHARDWRIGHT_BODY static float decode(uint32_t word, int shift) {
    if constexpr (kType == DataType::kFp32) {
      return std::bit_cast<float>(word);
    } else if constexpr (kType == DataType::kFp16) {
      return widen_fp16(word >> shift);
    } else {
      const uint32_t half = shift < 16 ? word : word >> 16;
      const uint32_t power = static_cast<uint32_t>(127 + 23 - shift % 16) << 23;
      const uint32_t mask = ((1U << kBits) - 1) << shift % 16;
      return std::bit_cast<float>(mask_and_set(half, mask, power)) - std::bit_cast<float>(power);
    }
  }

  float sums_[kColumns] = {};
  float biases_ = 0;
};

// Turns ids into the rows of a pruned table.
template <int kCount>
SHARDWRIGHT_BODY void remap(const ShardRows& shard, int64_t (&ids)[kCount]) {
  const auto remap_as = [&](const auto* map) {
    std::remove_cvref_t<decltype(*map)> rows[kCount];
    SHARDWRIGHT_UNROLLED
    for (int k = 0; k < kCount; ++k) {
      rows[k] = is_below(ids[k], shard.id_count) ? load(map + ids[k]) : kPrunedId;
    }
    SHARDWRIGHT_UNROLLED
    for (int k = 0; k < kCount; ++k) ids[k] = rows[k];
  };
  if (shard.has_wide_remapping) return remap_as(reinterpret_cast<const int64_t*>(shard.remapping));
  remap_as(reinterpret_cast<const int32_t*>(shard.remapping));
}

// The ids of the rows in flight. A warp stalls at the first instruction that names a loaded value,
// so an int32 id is not even sign-extended until it is needed.
class IdGroup {
 public:
  SHARDWRIGHT_BODY void fetch(const std::byte* first, const Indices& ids, int count) {
    SHARDWRIGHT_UNROLLED
    for (int k = 0; k < kRowsInFlight; ++k) {
      const std::byte* address = first + k * ids.step_bytes;
      if (k < count) low_[k] = load_as<int32_t>(address);
      if (k < count && ids.is_wide) high_[k] = load_as<int32_t>(address + 4);
    }
  }

  SHARDWRIGHT_BODY int64_t get(int k, const Indices& ids) const {
    return int64_t{ids.is_wide ? high_[k] : low_[k] >> 31} << 32 | static_cast<uint32_t>(low_[k]);
  }

 private:
  int32_t low_[kRowsInFlight] = {};
  int32_t high_[kRowsInFlight] = {};
};

SHARDWRIGHT_BODY int rows_in_flight(int64_t left) {
  return static_cast<int>(std::min(left, int64_t{kRowsInFlight}));
}

// Adds the rows of `length` ids, from `begin`. Returns whether any id was bad. Each stage is issued
// for all the rows in flight before the next begins, so that their cache misses overlap.
template <DataType kType>
SHARDWRIGHT_BODY bool pool_chunk(const LookupTask& task, int64_t begin, int64_t length, int chunk,
                                 ChunkSums<kType>& sums) {
  using Sums = ChunkSums<kType>;
  // Copies, or the compiler would read each field again under every row's condition.
  const ShardRows shard = task.shard;
  const Indices ids = task.ids;
  Floats weights = task.weights;
  const bool is_weighted = weights.data != nullptr;
  if (is_weighted && task.position_count == 0) weights.data += begin * weights.step;

  const std::byte* next_id = ids.data + begin * ids.step_bytes;
  IdGroup group;
  group.fetch(next_id, ids, rows_in_flight(length));
  bool has_bad_id = false;
  SHARDWRIGHT_ROLLED
  for (int64_t left = length; left > 0; left -= kRowsInFlight) {
    const int count = rows_in_flight(left);
    int64_t rows[kRowsInFlight];
    SHARDWRIGHT_UNROLLED
    for (int k = 0; k < kRowsInFlight; ++k) {
      rows[k] = k < count ? group.get(k, ids) : kPrunedId;
      has_bad_id |= is_bad_id(rows[k], shard.id_count);
    }
    if (shard.remapping != nullptr) remap(task.shard, rows);

    typename Sums::Row stored[kRowsInFlight];
    float weight[kRowsInFlight];
    bool is_here[kRowsInFlight];
    SHARDWRIGHT_UNROLLED
    for (int k = 0; k < kRowsInFlight; ++k) {
      // Unsigned, so that one comparison turns away -1, bad ids and other shards' rows.
      const uint64_t row = static_cast<uint64_t>(rows[k]) - shard.first_row;
      is_here[k] = row < static_cast<uint64_t>(shard.rows);
      if (is_here[k]) stored[k] = Sums::fetch(shard.data + row * shard.stride_bytes, chunk);
      weight[k] = is_weighted && k < count ? load(weights.data + k * weights.step) : 1.0F;
    }
    if (is_weighted) weights.data += kRowsInFlight * weights.step;
    next_id += kRowsInFlight * ids.step_bytes;
    group.fetch(next_id, ids, rows_in_flight(left - kRowsInFlight));

    SHARDWRIGHT_UNROLLED
    for (int k = 0; k < kRowsInFlight; ++k) {
      if (is_here[k]) sums.add(stored[k], weight[k]);
    }
  }
  return has_bad_id;
}

SHARDWRIGHT_BODY void report_bad_ids(const LookupTask& task, int64_t bag, Faults* faults) {
  SHARDWRIGHT_ROLLED
  for (int64_t i = load(task.offsets + bag); i < load(task.offsets + bag + 1); ++i) {
    const int64_t id = load_index(task.ids, i);
    if (is_bad_id(id, task.shard.id_count)) report_bad_id(faults, task.output, bag, id);
  }
}

template <DataType kType>
SHARDWRIGHT_BODY void look_up_chunk(const LookupTask& task, int64_t thread, Faults* faults) {
  using Sums = ChunkSums<kType>;
  const int chunks = (task.shard.columns + Sums::kHeaderColumns - 1) / Sums::kColumns + 1;
  const int64_t row = thread / chunks;
  const auto chunk = static_cast<int>(thread - row * chunks);
  if (row >= task.rows) return;

  const int64_t bag = task.bag_of_row.data == nullptr ? row : load_index(task.bag_of_row, row);
  int64_t begin = 0;
  int64_t end = 0;
  if (is_below(bag, task.bags)) {
    begin = task.offsets == nullptr ? bag : load(task.offsets + bag);
    end = task.offsets == nullptr ? bag + 1 : load(task.offsets + bag + 1);
  }
  if (task.shares_out) {
    const int64_t id = load_index(task.ids, bag);
    const int64_t home_row = is_below(id, task.shard.id_count) ? id : 0;
    if (!is_below(home_row - task.shard.first_row, task.shard.rows)) return;
  }
  const bool checks = chunk == 0 && task.output != kUnchecked;
  if (task.position_count > 0 && end - begin > task.position_count) {
    end = begin + task.position_count;
    if (checks) atomic_or(&faults->malformed, Faults::kLongBag);
  }

  Sums sums;
  const bool has_bad_id = pool_chunk(task, begin, end - begin, chunk, sums);
  sums.write(task, row, chunk, task.is_mean ? static_cast<float>(end - begin) : 0);
  if (has_bad_id && checks) report_bad_ids(task, bag, faults);
}

template <typename Block>
SHARDWRIGHT_BODY void run_block(const LookupKernel& kernel, Block& block) {
  run_task(kernel.table, block, [&](const LookupTask& task, int64_t thread) {
    if (kernel.reloads != nullptr && load(kernel.reloads) != kernel.reloads_at_capture) {
      if (thread == 0) atomic_or(&kernel.faults->malformed, Faults::kStaleGraph);
      return;
    }
    switch (task.shard.type) {
      case DataType::kInt8:
        return look_up_chunk<DataType::kInt8>(task, thread, kernel.faults);
      case DataType::kInt4:
        return look_up_chunk<DataType::kInt4>(task, thread, kernel.faults);
      case DataType::kInt2:
        return look_up_chunk<DataType::kInt2>(task, thread, kernel.faults);
      case DataType::kFp16:
        return look_up_chunk<DataType::kFp16>(task, thread, kernel.faults);
      case DataType::kFp32:
        return look_up_chunk<DataType::kFp32>(task, thread, kernel.faults);
    }
  });
}

}  // namespace shardwright::cuda
