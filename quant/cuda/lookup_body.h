// The general lookup kernel, which takes any task. A thread owns one 16-byte chunk of the stored
// row, for one bag: it reads that chunk of each of the bag's rows, keeps the chunk's sums in
// registers, and writes them to their final columns. Threads are dealt out chunk by chunk and then
// bag by bag, with no regard to warps, so no lane idles at any width. At INT8 and dim 28 a row is
// two chunks, and a warp has 16 bags:
//
//   thread    0                          1                   2                          3
//   bag       0                          0                   1                          1
//   reads     scale, bias, columns 0-11  columns 12-27       scale, bias, columns 0-11  ...
//
// The threads of a bag read the same ids, scales and biases, which the cache broadcasts. No sum is
// shared between threads, so each is in id order and a column's value cannot depend on the plan.

#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "shardwright/quant/cuda/column_sums.h"
#include "shardwright/quant/cuda/lookup_steps.h"
#include "shardwright/quant/cuda/row_cache_body.h"

namespace shardwright::cuda {

// A thread asks for this many rows before it waits for the first.
inline constexpr int kRowsInFlight = 4;

template <DataType kType>
using ChunkSums = ColumnSums<kType, general_chunk_columns(kType), /*kIsWeighted=*/true>;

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

// Stands in for a CacheReader where all rows are on the GPU.
class ResidentReader {
 public:
  SHARDWRIGHT_BODY ResidentReader(const ShardRows& shard, bool /*keeps_records*/) : shard_(shard) {}
  SHARDWRIGHT_BODY const std::byte* find(uint64_t row) const {
    return shard_.data + row * shard_.stride_bytes;
  }
  SHARDWRIGHT_BODY void finish() const {}

 private:
  const ShardRows& shard_;
};

// Adds the rows of `length` ids, from `begin`. Returns whether any id was bad. Each stage is issued
// for all the rows in flight before the next begins, so that their cache misses overlap.
template <typename Reader, DataType kType>
SHARDWRIGHT_BODY bool pool_chunk(const LookupTask& task, int64_t begin, int64_t length, int chunk,
                                 ChunkSums<kType>& sums) {
  using Sums = ChunkSums<kType>;
  // Copies, or the compiler would read each field again under every row's condition.
  const ShardRows shard = task.shard;
  Reader reader(shard, chunk == 0);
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
      if (is_here[k]) stored[k] = Sums::fetch_chunk(reader.find(row), chunk);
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
  reader.finish();
  return has_bad_id;
}

template <typename Reader, DataType kType>
SHARDWRIGHT_BODY void look_up_chunk(const LookupTask& task, int64_t thread, Faults* faults) {
  using Sums = ChunkSums<kType>;
  const int chunks = chunks_of(kType, task.shard.columns, Sums::kColumns);
  const int64_t row = thread / chunks;
  const auto chunk = static_cast<int>(thread - row * chunks);
  if (row >= task.rows) return;

  const int64_t bag = task.bag_of_row.data == nullptr ? row : load_index(task.bag_of_row, row);
  int64_t begin = 0;
  int64_t end = 0;
  if (is_below(bag, task.bags)) {
    begin = first_id_of(task.offsets, bag);
    end = first_id_of(task.offsets, bag + 1);
  }
  if (task.shares_out) {
    const int64_t id = load_index(task.ids, bag);
    const int64_t home_row = is_below(id, task.shard.id_count) ? id : 0;
    if (!is_below(home_row - task.shard.first_row, task.shard.rows)) return;
  }
  const bool checks = chunk == 0 && task.output != kUnchecked;
  if (task.position_count > 0 && end - begin > task.position_count) {
    end = begin + task.position_count;
    if (checks) report_malformed(faults, Faults::kLongBag);
  }

  Sums sums;
  const bool has_bad_id = pool_chunk<Reader, kType>(task, begin, end - begin, chunk, sums);
  const float divisor = task.is_mean ? static_cast<float>(end - begin) : 0;
  const Matrix out = task.out;
  const int columns = task.shard.columns;
  SHARDWRIGHT_UNROLLED
  for (int c = 0; c < Sums::kColumns; c += 4) {
    const int column = Sums::first_column_of(chunk) + c;
    if (is_below(column, columns)) store_quad(out, row, column, columns, sums.quad(c, divisor));
  }
  if (has_bad_id && checks) report_bad_ids(task, bag, faults);
}

template <typename Reader, typename Block>
SHARDWRIGHT_BODY void look_up_block(const LookupKernel& kernel, Block& block) {
  if (refuses_stale_graph(kernel.guard, kernel.faults, block)) return;
  run_task(kernel.table, block, [&](const LookupTask& task, int64_t thread) {
    with_type(task.shard.type, [&](auto type) {
      look_up_chunk<Reader, decltype(type)::value>(task, thread, kernel.faults);
    });
  });
}

template <typename Block>
SHARDWRIGHT_BODY void run_block(const LookupKernel& kernel, Block& block) {
  look_up_block<ResidentReader>(kernel, block);
}

template <typename Block>
SHARDWRIGHT_BODY void run_block(const CachedLookupKernel& kernel, Block& block) {
  look_up_block<CacheReader>(kernel, block);
}

}  // namespace shardwright::cuda
