// The kernel for long bags, and for batches too small to fill the GPU. In both, one thread's few
// rows in flight leave the memory idle. So a whole block fetches rows, up to 128 at once, and only
// the additions are left to the thread that owns a quad of a bag.
//
// A block has one tile of a few consecutive bags. It takes their ids in stages, each of three
// steps:
//
//   find   thread i checks the stage's id i, and finds its row and weight
//   copy   all threads copy those rows' part of the tile to shared memory
//   add    a thread adds its quad of those rows that are its bag's, in order

#pragma once

#include <algorithm>
#include <cstdint>

#include "shardwright/quant/cuda/column_sums.h"
#include "shardwright/quant/cuda/lookup_steps.h"

namespace shardwright::cuda {

struct RowStage {
  // Room for 32 rows of a tile of FP32, or 113 of INT8. Eight blocks then fit an A100's
  // multiprocessor, as many as its registers allow.
  static constexpr int kLines = 1024;

  LookupTask task;  // Threads read its fields as they need them, and so keep few in registers.
  int64_t begins[kBlockThreads + 1];  // Into the ids: of the block's bags, and the end of the last.
  const std::byte* rows[kBlockThreads];  // Null: it adds nothing.
  float weights[kBlockThreads];
  uint32_t headers[kBlockThreads];
  Words<4> lines[kLines];
};

// Which part of a task a block has.
struct TilePlace {
  SHARDWRIGHT_BODY TilePlace(int64_t block, int64_t task_bags, int bags_per_block,
                             int task_columns) {
    const Place place = place_of(block, Tiling::tiles(task_columns));
    first_bag = place.line * bags_per_block;
    bags = static_cast<int>(std::min<int64_t>(bags_per_block, task_bags - first_bag));
    first_column = place.column * Tiling::kColumns;
    columns = std::min(task_columns - first_column, int{Tiling::kColumns});
  }

  int64_t first_bag;
  int bags;
  int first_column;
  int columns;
};

// The row, if any, and the weight of the id at `position`, for the stage's `slot`.
SHARDWRIGHT_BODY void find_staged_row(RowStage& stage, const TilePlace& tile, int64_t position,
                                      int slot, Faults* faults) {
  const LookupTask& task = stage.task;
  const auto own_bag = [&] {
    return find_last(tile.bags, [&](int64_t bag) { return stage.begins[bag] <= position; });
  };
  const bool checks = tile.first_column == 0 && task.output != kUnchecked;
  int64_t row = load_index(task.ids, position);
  if (is_bad_id(row, task.shard.id_count)) {
    if (checks) report_bad_id(faults, task.output, tile.first_bag + own_bag(), row);
    row = kPrunedId;
  }
  if (task.position_count > 0) {
    position -= stage.begins[own_bag()];
    if (position >= task.position_count) {
      if (checks) report_malformed(faults, Faults::kLongBag);
      row = kPrunedId;
    }
  }
  const bool is_weighted = task.weights.data != nullptr && row != kPrunedId;
  stage.weights[slot] = is_weighted ? load(task.weights.data + position * task.weights.step) : 1;
  if (task.shard.remapping != nullptr && row != kPrunedId) {
    const bool is_wide = task.shard.has_wide_remapping;
    row = load_index({task.shard.remapping, is_wide ? 8 : 4, is_wide}, row);
  }
  stage.rows[slot] = find_row(task.shard, row);
}

// Earlier steps have filled in stage.task and stage.begins.
template <DataType kType, typename Block>
SHARDWRIGHT_BODY void look_up_tile(RowStage& stage, const TilePlace& tile, Faults* faults,
                                   Block& block) {
  using Sums = ColumnSums<kType, 4, /*kIsWeighted=*/true>;
  // A tile's codes start at a line, but for the header's four bytes. So its lines are laid out like
  // a row of their own, although only the first tile's start with the header.
  const int first_byte = tile.first_column / 4 * Sums::kBytes;
  const int quads = quads_of(tile.columns);
  const int row_lines = (Sums::kHeaderBytes + quads * Sums::kBytes + 15) / 16;
  const int most_rows = std::min(RowStage::kLines / row_lines, int{kBlockThreads});
  PerThread<Sums, kBlockThreads> sums;

  const int64_t end = block.read(stage.begins[tile.bags]);
  SHARDWRIGHT_ROLLED
  for (int64_t first = block.read(stage.begins[0]); first < end; first += most_rows) {
    const auto rows = static_cast<int>(std::min<int64_t>(most_rows, end - first));
    block.step([&](int slot) {
      if (slot < rows) find_staged_row(stage, tile, first + slot, slot, faults);
    });
    block.step([&](int thread) {
      if (Sums::kHeaderBytes > 0 && thread < rows && stage.rows[thread] != nullptr) {
        start_copy(&stage.headers[thread], stage.rows[thread]);
      }
      // A thread copies the same line of every so many rows.
      const int step = kBlockThreads / row_lines;
      const int line = thread % row_lines;
      SHARDWRIGHT_ROLLED
      for (int slot = thread / row_lines; thread < step * row_lines && slot < rows; slot += step) {
        if (const std::byte* row = stage.rows[slot]) {
          start_copy(&stage.lines[slot * row_lines + line], row + first_byte + int64_t{line} * 16);
        }
      }
      finish_copies();
    });
    block.step([&](int thread) {
      const int bag = thread / quads;
      if (bag >= tile.bags) return;
      const auto slot_of = [&](int64_t position) {
        return static_cast<int>(std::min<int64_t>(std::max<int64_t>(position - first, 0), rows));
      };
      const int last = slot_of(stage.begins[bag + 1]);
      for (int slot = slot_of(stage.begins[bag]); slot < last; ++slot) {
        if (stage.rows[slot] == nullptr) continue;
        const auto* row = reinterpret_cast<const std::byte*>(&stage.lines[slot * row_lines]);
        sums[thread].add({Sums::copied_quad(row, thread % quads), stage.headers[slot]},
                         stage.weights[slot]);
      }
    });
  }
  block.step([&](int thread) {
    const int bag = thread / quads;
    if (bag >= tile.bags) return;
    const LookupTask& task = stage.task;
    const int64_t length = task.is_mean ? stage.begins[bag + 1] - stage.begins[bag] : 0;
    store_quad(task.out, tile.first_bag + bag, tile.first_column + thread % quads * 4,
               task.shard.columns, sums[thread].quad(0, static_cast<float>(length)));
  });
}

template <>
struct Shared<LongBagsKernel> : RowStage {};

template <typename Block>
SHARDWRIGHT_BODY void run_block(const LongBagsKernel& kernel, Block& block) {
  if (refuses_stale_graph(kernel.guard, kernel.faults, block)) return;
  const TaskBlock<LookupTask> own = find_task(kernel.table, block.index);
  const LookupTask& task = own.task;
  const TilePlace tile(own.number, task.rows, task.bags_per_block, task.shard.columns);
  RowStage& stage = block.shared;
  block.step([&](int thread) {
    if (thread == 0) stage.task = task;
    for (int bag = thread; bag <= tile.bags; bag += kBlockThreads) {
      stage.begins[bag] = first_id_of(task.offsets, tile.first_bag + bag);
    }
  });
  with_type(task.shard.type, [&](auto type) {
    look_up_tile<decltype(type)::value>(stage, tile, kernel.faults, block);
  });
}

}  // namespace shardwright::cuda
