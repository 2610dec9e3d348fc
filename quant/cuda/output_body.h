// The kernels that move results to where the caller wants them. Neighbouring threads take
// neighbouring columns.

#pragma once

#include <cstdint>

#include "shardwright/quant/cuda/operand_access.h"

namespace shardwright::cuda {

struct QuadPlace {
  int64_t row;
  int64_t column;
};

SHARDWRIGHT_BODY QuadPlace place_of_thread(int64_t thread, int64_t columns) {
  const int64_t quads = (columns + 3) / 4;
  return {thread / quads, thread % quads * 4};
}

template <typename Block>
SHARDWRIGHT_BODY void run_block(const AssembleKernel& kernel, Block& block) {
  run_task(kernel.table, block, [](const AssembleTask& task, int64_t thread) {
    const auto [row, column] = place_of_thread(thread, task.columns);
    if (row >= task.rows) return;
    Quad sum = load_quad(in_global_memory(task.parts), row, column, task.columns);
    for (int64_t p = 1; p < task.part_count; ++p) {
      const Quad part = load_quad(in_global_memory(task.parts + p), row, column, task.columns);
      SHARDWRIGHT_UNROLLED
      for (int i = 0; i < 4; ++i) sum.value[i] += part.value[i];
    }
    if (task.mean_offsets != nullptr) {
      const int64_t length = load(task.mean_offsets + row + 1) - load(task.mean_offsets + row);
      divide_for_mean(sum, static_cast<float>(length));
    }
    const int64_t to = task.origins == nullptr ? row : load(task.origins + row) - task.first_origin;
    store_quad(task.out, to, column, task.columns, sum);
  });
}

template <typename Block>
SHARDWRIGHT_BODY void run_block(const ExpandKernel& kernel, Block& block) {
  run_task(kernel.table, block, [](const ExpandTask& task, int64_t thread) {
    const auto [row, column] = place_of_thread(thread, task.columns);
    if (row >= task.rows) return;
    const bool is_sequence = task.sample_offsets != nullptr;
    const int64_t sample =
        is_sequence ? find_last_up_to(task.sample_offsets, task.samples, row) : row;
    const int64_t bag = load_index(task.bag_of_sample, sample);
    Quad quad = {};
    if (is_below(bag, task.bags)) {
      const int64_t from = is_sequence ? load(task.bag_offsets + bag) - load(task.bag_offsets) +
                                             row - load(task.sample_offsets + sample)
                                       : bag;
      quad = load_quad(task.from, from, column, task.columns);
    }
    store_quad(task.out, row, column, task.columns, quad);
  });
}

template <typename Block>
SHARDWRIGHT_BODY void run_block(const CopyKernel& kernel, Block& block) {
  block.step([&](int thread) {
    const int64_t element = block.index * kBlockThreads + thread;
    const int64_t row = element / kernel.columns;
    const int64_t column = element % kernel.columns;
    if (row >= kernel.rows) return;
    const int64_t from_row = kernel.from_rows == nullptr ? row : load(kernel.from_rows + row);
    const int64_t bytes = kernel.element_bytes;
    const std::byte* from =
        kernel.from + (from_row * kernel.from_strides[0] + column * kernel.from_strides[1]) * bytes;
    const int64_t to_row = kernel.to_rows == nullptr ? row : load(kernel.to_rows + row);
    std::byte* to =
        kernel.to + (to_row * kernel.to_strides[0] + column * kernel.to_strides[1]) * bytes;
    if (bytes == 8) return store_as(to, load_as<uint64_t>(from));
    if (bytes == 4) return store_as(to, load_as<uint32_t>(from));
    if (bytes == 2) return store_as(to, load_as<uint16_t>(from));
    store_as(to, load_as<uint8_t>(from));
  });
}

}  // namespace shardwright::cuda
