// The kernel for plain bags that mostly have one id, and for sequences. Such a bag gives a thread
// only one row to wait for. So a thread owns one quad of several bags, and asks for the first row
// of each before it uses any. Neighbouring threads have neighbouring quads, and write whole lines.
//
// Any further ids of a bag are added one at a time.

#pragma once

#include <cstdint>

#include "shardwright/quant/cuda/column_sums.h"
#include "shardwright/quant/cuda/lookup_steps.h"

namespace shardwright::cuda {

template <DataType kType, typename Id, int kBags>
SHARDWRIGHT_BODY void look_up_quads(const LookupTask& task, int64_t thread, Faults* faults) {
  using Sums = ColumnSums<kType, 4, /*kIsWeighted=*/false>;
  const Place place = place_of(thread, quads_of(task.shard.columns));
  const int quad = place.column;
  const int64_t first_bag = place.line * kBags;
  if (first_bag >= task.rows) return;
  const auto id_at = [&](int64_t i) {
    return load_as<Id>(task.ids.data + i * task.ids.step_bytes);
  };

  int64_t begins[kBags + 1];
  SHARDWRIGHT_UNROLLED
  for (int k = 0; k <= kBags; ++k) {
    begins[k] = first_id_of(task.offsets, std::min(first_bag + k, task.rows));
  }
  Id ids[kBags];
  SHARDWRIGHT_UNROLLED
  for (int k = 0; k < kBags; ++k) ids[k] = begins[k] < begins[k + 1] ? id_at(begins[k]) : kPrunedId;

  // A row of zeros leaves every sum as it is.
  typename Sums::Row stored[kBags] = {};
  uint32_t unusual = 0;  // A bit for each bag that has more ids, or one without a row here.
  SHARDWRIGHT_UNROLLED
  for (int k = 0; k < kBags; ++k) {
    const std::byte* row = find_row(task.shard, ids[k]);
    if (row != nullptr) stored[k] = Sums::fetch_quad(row, quad);
    if (begins[k + 1] - begins[k] > 1 || (row == nullptr && ids[k] != kPrunedId)) unusual |= 1 << k;
  }
  SHARDWRIGHT_UNROLLED
  for (int k = 0; k < kBags; ++k) {
    if (first_bag + k >= task.rows || (unusual >> k & 1) != 0) continue;
    Sums sums;
    sums.add(stored[k]);
    store_quad(task.out, first_bag + k, quad * 4, task.shard.columns, sums.quad(0, 0));
  }

  SHARDWRIGHT_ROLLED
  for (int64_t bag = first_bag; unusual != 0; ++bag, unusual >>= 1) {
    if ((unusual & 1) == 0) continue;
    const int64_t begin = first_id_of(task.offsets, bag);
    const int64_t end = first_id_of(task.offsets, bag + 1);
    Sums sums;
    bool has_bad_id = false;
    SHARDWRIGHT_ROLLED
    for (int64_t i = begin; i < end; ++i) {
      const Id id = id_at(i);
      has_bad_id |= is_bad_id(id, task.shard.id_count);
      if (const std::byte* row = find_row(task.shard, id)) sums.add(Sums::fetch_quad(row, quad));
    }
    store_quad(task.out, bag, quad * 4, task.shard.columns,
               sums.quad(0, task.is_mean ? static_cast<float>(end - begin) : 0));
    if (has_bad_id && quad == 0 && task.output != kUnchecked) report_bad_ids(task, bag, faults);
  }
}

template <int kThreads, int kBags, typename Block>
SHARDWRIGHT_BODY void run_block(const Shaped<OneIdBagsKernel, kThreads, kBags>& kernel,
                                Block& block) {
  if (refuses_stale_graph(kernel.guard, kernel.faults, block)) return;
  const TaskBlock<LookupTask> own = find_task(kernel.table, block.index);
  block.step([&](int thread) {
    with_types(own.task, [&](auto type, auto id) {
      look_up_quads<decltype(type)::value, decltype(id), kBags>(
          own.task, own.number * kThreads + thread, kernel.faults);
    });
  });
}

}  // namespace shardwright::cuda
