// A small call in one launch. A block finds where its bags begin by adding up the lengths before
// them, and then looks them up as in long_bags_body.h. That repeats work in every block, which for
// a few thousand bags is meant to cost less than the launch of a scan.

#pragma once

#include <algorithm>
#include <cstdint>

#include "shardwright/quant/cuda/long_bags_body.h"

namespace shardwright::cuda {

// A block adds up in two levels: its threads, and groups of them.
struct LengthSums {
  static constexpr int kGroupThreads = 16;
  static constexpr int kGroups = kBlockThreads / kGroupThreads;

  int64_t earlier[kBlockThreads];  // A share for each thread of the bags before the block's own.
  int64_t own[kBlockThreads];      // The length of each of those.
  int64_t earlier_of_group[kGroups];
  int64_t own_of_group[kGroups];
};

template <int kRoom>
struct Shared<InlineSmallCall<kRoom>> : RowStage {
  LengthSums lengths;
};

// Calls found(i, offset) in a step, for i from 0 to `count`, with the capped sum of the lengths
// before bag `first + i`. The count is at most kBlockThreads.
template <typename Block, typename Found>
SHARDWRIGHT_BODY void sum_lengths(const BagSizes& sizes, int64_t first, int count, Block& block,
                                  const Found& found) {
  constexpr int kGroupThreads = LengthSums::kGroupThreads;
  LengthSums& shared = block.shared.lengths;
  const CappedSums sums(sizes);
  block.step([&](int thread) {
    shared.own[thread] = thread < count ? sums.length_of(first + thread) : 0;
    int64_t earlier = 0;
    for (int64_t bag = thread; bag < first; bag += kBlockThreads) {
      earlier = sums.add(earlier, sums.length_of(bag));
    }
    shared.earlier[thread] = earlier;
  });
  block.step([&](int group) {
    if (group >= LengthSums::kGroups) return;
    const int start = group * kGroupThreads;
    shared.earlier_of_group[group] = sums.add_all(0, &shared.earlier[start], kGroupThreads);
    shared.own_of_group[group] = sums.add_all(0, &shared.own[start], kGroupThreads);
  });
  block.step([&](int thread) {
    for (int i = thread; i <= count; i += kBlockThreads) {
      const int place = i % kGroupThreads;
      int64_t offset = sums.add_all(0, shared.earlier_of_group, LengthSums::kGroups);
      offset = sums.add_all(offset, shared.own_of_group, i / kGroupThreads);
      found(i, sums.add_all(offset, shared.own + (i - place), place));
    }
  });
}

// Finds what ScanKernel would.
template <typename Block>
SHARDWRIGHT_BODY void check_bag_sizes(const BagSizes& sizes, Faults* faults, Block& block) {
  sum_lengths(sizes, sizes.bags, 0, block, [&](int /*i*/, int64_t ids) {
    if (ids != sizes.ids) report_malformed(faults, Faults::kLengths);
  });
  if (!sizes.has_offsets) return;
  block.step([&](int thread) {
    const CappedSums sums(sizes);
    bool is_wrong = thread == 0 && load_index(sizes.offsets, 0) != 0;
    for (int64_t bag = thread; bag < sizes.bags; bag += kBlockThreads) {
      is_wrong |= sums.step_between_offsets(bag) != sums.length_of(bag);
    }
    if (is_wrong) report_malformed(faults, Faults::kLengths);
  });
}

template <int kRoom, typename Block>
SHARDWRIGHT_BODY void run_block(const InlineSmallCall<kRoom>& call, Block& block) {
  if (refuses_stale_graph(call.guard, call.faults, block)) return;
  if (block.index == call.task_blocks) return check_bag_sizes(call.sizes, call.faults, block);

  const SmallTask& given = call.tasks[find_last(
      call.task_count, [&](int64_t task) { return call.tasks[task].first_block <= block.index; })];
  const LookupTask& resident = in_global_memory(call.resident_tasks + given.resident);
  const TilePlace tile(block.index - given.first_block, given.bags, given.bags_per_block,
                       resident.shard.columns);
  RowStage& stage = block.shared;
  sum_lengths(call.sizes, given.first_bag + tile.first_bag, tile.bags, block,
              [&](int bag, int64_t offset) {
                stage.begins[bag] = std::min(offset, call.sizes.ids);
                if (bag > 0) return;
                LookupTask& task = stage.task = resident;
                task.ids = call.ids;
                task.output = given.output;
                task.out = {given.out, given.out_row_bytes,
                            call.output_type == ScalarType::kFloat32 ? 4 : 2, call.output_type,
                            given.has_aligned_quads};
                if (given.uses_batch_weights) task.weights = call.weights;
              });
  with_type(resident.shard.type, [&](auto type) {
    look_up_tile<decltype(type)::value>(stage, tile, call.faults, block);
  });
}

}  // namespace shardwright::cuda
