// The kernel for plain bags. Threads are dealt out as in lookup_body.h, but the types of the rows
// and the ids are known when compiling, there are no weights or remappings, and a thread has at
// most 16 sums. So twice as many threads fit on a multiprocessor.
//
// A thread's 16 results fill 64 bytes, and stored directly, each instruction would half fill its
// sectors. So they pass through shared memory, and neighbouring threads store neighbouring quads.

#pragma once

#include <cstdint>

#include "shardwright/quant/cuda/column_sums.h"
#include "shardwright/quant/cuda/lookup_steps.h"

namespace shardwright::cuda {

template <int kThreads, int kRows>
struct Shared<Shaped<PlainBagsKernel, kThreads, kRows>> {
  struct Results {
    Quad quads[4];
    // These also make the stride 80 bytes, at which a quarter of a warp shares no bank.
    int64_t row;  // Of the output.
    int first_column;
  };

  Results of_thread[kThreads];
};

// Adds the rows of ids [begin, end). Returns whether any had no row here.
template <typename Id, int kRows, typename Sums>
SHARDWRIGHT_BODY bool pool_plain_chunk(const LookupTask& task, int64_t begin, int64_t end,
                                       int chunk, Sums& sums) {
  const std::byte* const data = task.shard.data;
  const int64_t first_row = task.shard.first_row;
  const auto rows = static_cast<uint32_t>(task.shard.rows);
  const uint32_t stride_bytes = task.shard.stride_bytes;
  const Id* const ids_end = reinterpret_cast<const Id*>(task.ids.data) + end;
  bool has_stray = false;
  SHARDWRIGHT_ROLLED
  for (const Id* next = ids_end - (end - begin); next < ids_end; next += kRows) {
    const auto count = static_cast<int>(std::min<int64_t>(ids_end - next, kRows));
    Id ids[kRows];
    SHARDWRIGHT_UNROLLED
    for (int k = 0; k < kRows; ++k) ids[k] = k < count ? load(next + k) : kPrunedId;
    // A row of zeros leaves every sum as it is, since no sum is ever -0.
    typename Sums::Row stored[kRows] = {};
    SHARDWRIGHT_UNROLLED
    for (int k = 0; k < kRows; ++k) {
      const uint64_t row = static_cast<uint64_t>(int64_t{ids[k]}) - first_row;
      if (row < rows) {
        stored[k] =
            Sums::fetch_chunk(data + uint64_t{static_cast<uint32_t>(row)} * stride_bytes, chunk);
      }
      has_stray |= row >= rows && ids[k] != kPrunedId;
    }
    SHARDWRIGHT_UNROLLED
    for (int k = 0; k < kRows; ++k) sums.add(stored[k]);
  }
  return has_stray;
}

template <DataType kType, typename Id, int kRows, typename Results>
SHARDWRIGHT_BODY void look_up_plain_chunk(const LookupTask& task, int64_t thread, Faults* faults,
                                          Results& results) {
  using Sums = ColumnSums<kType, plain_chunk_columns(kType), /*kIsWeighted=*/false>;
  const auto [bag, chunk] = place_of(thread, chunks_of(kType, task.shard.columns, Sums::kColumns));
  results.row = bag;
  results.first_column = Sums::first_column_of(chunk);
  if (bag >= task.rows) return;

  Sums sums;
  const bool has_stray = pool_plain_chunk<Id, kRows>(
      task, first_id_of(task.offsets, bag), first_id_of(task.offsets, bag + 1), chunk, sums);
  // Read again, because the loop has no registers to spare for them.
  const int64_t row = results.row;
  const int64_t length =
      task.is_mean ? first_id_of(task.offsets, row + 1) - first_id_of(task.offsets, row) : 0;
  SHARDWRIGHT_UNROLLED
  for (int c = 0; c < Sums::kColumns; c += 4) {
    results.quads[c / 4] = sums.quad(c, static_cast<float>(length));
  }
  if (has_stray && chunk == 0 && task.output != kUnchecked) report_bad_ids(task, row, faults);
}

template <int kThreads, int kRows, typename Block>
SHARDWRIGHT_BODY void run_block(const Shaped<PlainBagsKernel, kThreads, kRows>& kernel,
                                Block& block) {
  if (refuses_stale_graph(kernel.guard, kernel.faults, block)) return;
  const TaskBlock<LookupTask> own = find_task(kernel.table, block.index);
  const LookupTask& task = own.task;
  auto& of_thread = block.shared.of_thread;
  block.step([&](int thread) {
    with_types(task, [&](auto type, auto id) {
      look_up_plain_chunk<decltype(type)::value, decltype(id), kRows>(
          task, own.number * kThreads + thread, kernel.faults, of_thread[thread]);
    });
  });
  block.step([&](int thread) {
    const Matrix out = task.out;
    const int columns = task.shard.columns;
    with_type(task.shard.type, [&](auto type) {
      constexpr int kQuads = plain_chunk_columns(decltype(type)::value) / 4;
      SHARDWRIGHT_ROLLED
      for (int quad = thread; quad < kThreads * kQuads; quad += kThreads) {
        const auto& results = of_thread[quad / kQuads];
        const int column = results.first_column + quad % kQuads * 4;
        if (results.row >= task.rows || !is_below(column, columns)) continue;
        store_quad(out, results.row, column, columns, results.quads[quad % kQuads]);
      }
    });
  });
}

}  // namespace shardwright::cuda
