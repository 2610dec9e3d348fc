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

// Every length and sum stops at one more than the ids, which shows the fault and cannot overflow.
class CappedSums {
 public:
  SHARDWRIGHT_BODY explicit CappedSums(const ScanKernel& kernel) : kernel_(kernel) {}

  SHARDWRIGHT_BODY int64_t add(int64_t a, int64_t b) const { return std::min(a + b, cap()); }

  SHARDWRIGHT_BODY int64_t add_all(int64_t sum, const int64_t* values, int count) const {
    for (int i = 0; i < count; ++i) sum = add(sum, values[i]);
    return sum;
  }

  SHARDWRIGHT_BODY int64_t length_of(int64_t bag) const {
    const auto length =
        kernel_.has_lengths
            ? load_index(kernel_.lengths, bag)
            : static_cast<int64_t>(static_cast<uint64_t>(load_index(kernel_.offsets, bag + 1)) -
                                   static_cast<uint64_t>(load_index(kernel_.offsets, bag)));
    return is_below(length, cap()) ? length : cap();
  }

 private:
  SHARDWRIGHT_BODY int64_t cap() const { return kernel_.ids + 1; }

  const ScanKernel& kernel_;
};

SHARDWRIGHT_BODY void write_offset(const ScanKernel& kernel, int64_t bag, int64_t offset) {
  store(kernel.out + bag, std::min(offset, kernel.ids));
  const bool is_wrong = (bag == kernel.bags && offset != kernel.ids) ||
                        (kernel.has_offsets && offset != load_index(kernel.offsets, bag));
  if (is_wrong && kernel.faults != nullptr) atomic_or(&kernel.faults->malformed, Faults::kLengths);
}

template <typename Block>
SHARDWRIGHT_BODY void run_block(const ScanKernel& kernel, Block& block) {
  constexpr int kGroupThreads = Shared<ScanKernel>::kGroupThreads;
  constexpr int kGroups = Shared<ScanKernel>::kGroups;
  Shared<ScanKernel>& shared = block.shared;
  const CappedSums sums(kernel);
  const auto first_bag = [&, each = kernel.bags_per_thread()](int thread) {
    return std::min((block.index * kBlockThreads + thread) * each, kernel.bags);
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
      atomic_or(&kernel.faults->malformed, Faults::kInverseIndex);
    }
  });
}

}  // namespace shardwright::cuda
