// The kernels that send ids to the shards that own them: count, and after a scan, pack. A thread
// takes one bag for one shard, so ids keep their order and a row-wise sum repeats from run to run.

#pragma once

#include <bit>
#include <cstdint>

#include "shardwright/quant/cuda/operand_access.h"

namespace shardwright::cuda {

SHARDWRIGHT_BODY bool selects(const IdSelection& selection, int64_t id) {
  if (!is_below(id, selection.id_count)) return selection.takes_strays;
  return is_below(id - selection.first_id, selection.end_id - selection.first_id);
}

SHARDWRIGHT_BODY uint64_t stir(uint64_t state, uint64_t value) {
  state = (state ^ value) * 0x9e3779b97f4a7c15;
  return (state ^ state >> 32) + 1;
}

template <typename Block>
SHARDWRIGHT_BODY void run_block(const CountKernel& kernel, Block& block) {
  run_task(kernel.table, block, [&](const CountTask& task, int64_t bag) {
    const IdSelection selection = task.selection;
    if (bag >= selection.bags) return;
    const int64_t begin = load(selection.offsets + bag);
    const int64_t end = load(selection.offsets + bag + 1);
    const int32_t output = task.output;
    if (output != kUnchecked && end - begin > task.longest_bag) {
      report_malformed(kernel.faults, Faults::kLongBag);
    }
    const bool digests = kernel.digest != nullptr && task.counts != nullptr;
    int64_t count = 0;
    uint64_t digest = stir(stir(0, block.index), bag);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t id = load_index(kernel.ids, i);
      if (output != kUnchecked && is_bad_id(id, selection.id_count)) {
        report_bad_id(kernel.faults, output, bag, id);
      }
      if (!selects(selection, id)) continue;
      ++count;
      if (!digests) continue;
      const float weight =
          task.has_weights ? load(kernel.weights.data + i * kernel.weights.step) : 0;
      digest = stir(stir(digest, id), std::bit_cast<uint32_t>(weight));
    }
    if (digests) {
      atomic_add(kernel.digest + bag % kBlockThreads, stir(digest, end - begin));
    }
    if (task.counts != nullptr) store(task.counts + bag, count);
  });
}

template <typename Block>
SHARDWRIGHT_BODY void run_block(const PackKernel& kernel, Block& block) {
  run_task(kernel.table, block, [&](const PackTask& in_memory, int64_t bag) {
    const PackTask task = in_memory;  // Or every store would force its fields to be read again.
    const IdSelection& selection = task.selection;
    if (bag > selection.bags) return;
    int64_t place = load(task.places + bag) - load(task.places);
    if (task.offsets != nullptr) store(task.offsets + bag, place);
    if (bag == selection.bags) return;

    const int64_t last = load(task.places + bag + 1) - load(task.places);
    const int64_t end = load(selection.offsets + bag + 1);
    for (int64_t i = load(selection.offsets + bag); i < end && place < last; ++i) {
      int64_t id = load_index(kernel.ids, i);
      if (!selects(selection, id)) continue;
      if (!is_below(id, selection.id_count)) id = kPrunedId;
      if (task.has_wide_ids) {
        store(reinterpret_cast<int64_t*>(task.ids) + place, id);
      } else {
        store(reinterpret_cast<int32_t*>(task.ids) + place, static_cast<int32_t>(id));
      }
      if (task.weights != nullptr) {
        store(task.weights + place, load(kernel.weights.data + i * kernel.weights.step));
      }
      if (task.origins != nullptr) store(task.origins + place, i);
      ++place;
    }
  });
}

}  // namespace shardwright::cuda
