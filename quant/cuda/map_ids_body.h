// The kernel that turns raw ids into rows, ahead of their lookup.

#pragma once

#include <cstdint>

#include "shardwright/quant/cuda/lookup_steps.h"

namespace shardwright::cuda {

template <typename Block>
SHARDWRIGHT_BODY void run_block(const MapIdsKernel& kernel, Block& block) {
  if (refuses_stale_graph(kernel.guard, kernel.faults, block)) return;
  run_task(kernel.table, block, [&](const MapIdsTask& in_memory, int64_t thread) {
    const MapIdsTask task = in_memory;  // Or every store would force its fields to be read again.
    if (thread >= task.thread_count) return;
    const IdIndex& index = task.index;
    const int64_t end = first_id_of(task.offsets, task.bags);
    uint64_t misses = 0;
    for (int64_t i = first_id_of(task.offsets, 0) + thread; i < end; i += task.thread_count) {
      const int64_t id = load_index(task.ids, i);
      int64_t row = kPrunedId;
      if (index.header->kind == IdMapKind::kModulo) {
        row = floor_mod(id, index.header->rows);
      } else if (index.takes(id)) {
        row = index.find(id, index.first_bucket_of(id));
        if (row < 0) {
          row = index.row_of_miss(id);
          ++misses;
        }
      }
      store(task.rows + i, row);
    }
    if (task.counts_misses && misses > 0) atomic_add(&index.header->misses, misses);
  });
}

}  // namespace shardwright::cuda
