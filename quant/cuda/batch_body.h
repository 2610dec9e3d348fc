// The kernels that check a batch's shape where it lies, so that the host need not read it.

#pragma once

#include <algorithm>
#include <cstdint>

#include "shardwright/quant/cuda/operand_access.h"

namespace shardwright::cuda {

// A block adds up in two levels: its threads, and groups of them.
template <>
struct Shared<ScanKernel> {
  static constexpr int kGroupThreads = 16;
  static constexpr int kGroups = kBlockThreads / kGroupThreads;

  int64_t of_thread[kBlockThreads];
  int64_t of_group[kGroups];
  int64_t earlier_blocks[kBlockThreads];  // A share for each thread.
  int64_t earlier_blocks_of_group[kGroups];
};

SHARDWRIGHT_BODY void write_offset(const ScanKernel& kernel, int64_t bag, int64_t offset) {
  store(kernel.out + bag, std::min(offset, kernel.sizes.ids));
  const bool is_wrong =
      (bag == kernel.sizes.bags && offset != kernel.sizes.ids) ||
      (kernel.sizes.has_offsets && offset != load_index(kernel.sizes.offsets, bag));
  if (is_wrong && kernel.faults != nullptr) report_malformed(kernel.faults, Faults::kLengths);
}

template <typename Block>
SHARDWRIGHT_BODY void run_block(const ScanKernel& kernel, Block& block) {
  constexpr int kGroupThreads = Shared<ScanKernel>::kGroupThreads;
  constexpr int kGroups = Shared<ScanKernel>::kGroups;
  Shared<ScanKernel>& shared = block.shared;
  const CappedSums sums(kernel.sizes);
  const auto first_bag = [&, each = kernel.bags_per_thread()](int thread) {
    return std::min((block.index * kBlockThreads + thread) * each, kernel.sizes.bags);
  };

  block.step([&](int thread) {
    int64_t own = 0;
    for (int64_t bag = first_bag(thread); bag < first_bag(thread + 1); ++bag) {
      own = sums.add(own, sums.length_of(bag));
    }
    int64_t earlier = 0;
    for (int64_t other = thread; !kernel.only_sums && other < block.index; other += kBlockThreads) {
      earlier = sums.add(earlier, load(kernel.block_sums + other));
    }
    shared.of_thread[thread] = own;
    shared.earlier_blocks[thread] = earlier;
  });
  block.step([&](int group) {
    if (group >= kGroups) return;
    const int first = group * kGroupThreads;
    shared.of_group[group] = sums.add_all(0, &shared.of_thread[first], kGroupThreads);
    shared.earlier_blocks_of_group[group] =
        sums.add_all(0, &shared.earlier_blocks[first], kGroupThreads);
  });
  block.step([&](int thread) {
    if (kernel.only_sums) {
      if (thread > 0) return;
      return store(kernel.block_sums + block.index, sums.add_all(0, shared.of_group, kGroups));
    }
    const int place = thread % kGroupThreads;
    int64_t offset = sums.add_all(0, shared.earlier_blocks_of_group, kGroups);
    offset = sums.add_all(offset, shared.of_group, thread / kGroupThreads);
    offset = sums.add_all(offset, &shared.of_thread[thread - place], place);
    if (block.index == 0 && thread == 0) write_offset(kernel, 0, 0);
    for (int64_t bag = first_bag(thread); bag < first_bag(thread + 1); ++bag) {
      offset = sums.add(offset, sums.length_of(bag));
      write_offset(kernel, bag + 1, offset);
    }
  });
}

template <typename Block>
SHARDWRIGHT_BODY void run_block(const CheckInverseKernel& kernel, Block& block) {
  block.step([&](int thread) {
    const int64_t entry = block.index * kBlockThreads + thread;
    const int64_t key = entry / kernel.samples;
    if (key >= kernel.keys) return;
    Indices bags = kernel.first_key;
    bags.data += key * kernel.key_step_bytes;
    if (!is_below(load_index(bags, entry - key * kernel.samples), load(kernel.bags_of_key + key))) {
      report_malformed(kernel.faults, Faults::kInverseIndex);
    }
  });
}

template <typename Block>
SHARDWRIGHT_BODY void run_block(const CheckOffsetsKernel& kernel, Block& block) {
  run_task(kernel.table, block, [&](const CheckOffsetsTask& task, int64_t bag) {
    if (bag > task.bags) return;
    const int64_t offset = load(task.offsets + bag);
    const bool is_in_order =
        bag == task.bags ? offset == task.ids : offset <= load(task.offsets + bag + 1);
    if (!is_in_order || (bag == 0 && offset != 0)) report_malformed(task.faults, Faults::kLengths);
  });
}

}  // namespace shardwright::cuda
