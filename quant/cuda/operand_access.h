// How kernel bodies read and write the operands of cuda/operands.h.

#pragma once

#include <bit>
#include <cstdint>

#include "shardwright/quant/cuda/intrinsics.h"
#include "shardwright/quant/cuda/kernels.h"
#include "shardwright/quant/resident_columns.h"

namespace shardwright::cuda {

SHARDWRIGHT_BODY int64_t load_index(const Indices& indices, int64_t i) {
  const std::byte* address = indices.data + i * indices.step_bytes;
  return indices.is_wide ? load_as<int64_t>(address) : load_as<int32_t>(address);
}

// 0 <= value < count, in one comparison.
SHARDWRIGHT_BODY bool is_below(int64_t value, int64_t count) {
  return static_cast<uint64_t>(value) < static_cast<uint64_t>(count);
}

// Neither one of the table's ids nor kPrunedId.
SHARDWRIGHT_BODY bool is_bad_id(int64_t id, int64_t id_count) {
  static_assert(kPrunedId == -1);
  return static_cast<uint64_t>(id) + 1 > static_cast<uint64_t>(id_count);
}

// The last index below `count` for which holds(index). It must hold for 0, and for none after the
// first for which it does not.
template <typename Holds>
SHARDWRIGHT_BODY int64_t find_last(int64_t count, const Holds& holds) {
  int64_t first = 0;
  for (; count > 1; count -= count >> 1) {
    if (holds(first + (count >> 1))) first += count >> 1;
  }
  return first;
}

// The last of `count` ascending values that is at most `value`. The first must be.
SHARDWRIGHT_BODY int64_t find_last_up_to(const int64_t* values, int64_t count, int64_t value) {
  return find_last(count, [&](int64_t i) { return load(values + i) <= value; });
}

// A block's task, and its number among that task's blocks.
template <typename Task>
struct TaskBlock {
  const Task& task;
  int64_t number;
};

template <typename Task>
SHARDWRIGHT_BODY TaskBlock<Task> find_task(const TaskTable<Task>& table, int64_t block) {
  const int64_t index = find_last_up_to(table.first_blocks, table.count, block);
  return {in_global_memory(table.tasks + index), block - load(table.first_blocks + index)};
}

// Calls body(task, thread), with the task's threads numbered from 0. Its last block may have spare
// threads, which the body must turn away.
template <typename Task, typename Block, typename Body>
SHARDWRIGHT_BODY void run_task(const TaskTable<Task>& table, Block& block, const Body& body) {
  const TaskBlock<Task> own = find_task(table, block.index);
  block.step([&](int thread) { body(own.task, own.number * kBlockThreads + thread); });
}

SHARDWRIGHT_BODY void tell_host(Faults* faults) {
  if (uint32_t* raised = in_global_memory(faults).raised) store_on_host(raised, 1);
}

SHARDWRIGHT_BODY void report_malformed(Faults* faults, uint32_t how) {
  atomic_or(&faults->malformed, how);
  tell_host(faults);
}

SHARDWRIGHT_BODY void report_bad_id(Faults* faults, int32_t output, int64_t bag, int64_t id) {
  if (atomic_add(&faults->bad_ids, 1) != 0) return;
  store(&faults->id, id);
  store(&faults->bag, bag);
  store(&faults->output, output);
  tell_host(faults);
}

// Every length and sum stops at one more than the ids, which shows the fault and cannot overflow.
class CappedSums {
 public:
  SHARDWRIGHT_BODY explicit CappedSums(const BagSizes& sizes) : sizes_(sizes) {}

  SHARDWRIGHT_BODY int64_t add(int64_t a, int64_t b) const { return std::min(a + b, cap()); }

  SHARDWRIGHT_BODY int64_t add_all(int64_t sum, const int64_t* values, int count) const {
    for (int i = 0; i < count; ++i) sum = add(sum, values[i]);
    return sum;
  }

  SHARDWRIGHT_BODY int64_t length_of(int64_t bag) const {
    const int64_t length =
        sizes_.has_lengths ? load_index(sizes_.lengths, bag) : step_between_offsets(bag);
    return is_below(length, cap()) ? length : cap();
  }

  // Unsigned, so that unchecked offsets wrap and do not overflow.
  SHARDWRIGHT_BODY int64_t step_between_offsets(int64_t bag) const {
    return static_cast<int64_t>(static_cast<uint64_t>(load_index(sizes_.offsets, bag + 1)) -
                                static_cast<uint64_t>(load_index(sizes_.offsets, bag)));
  }

 private:
  SHARDWRIGHT_BODY int64_t cap() const { return sizes_.ids + 1; }

  const BagSizes& sizes_;
};

SHARDWRIGHT_BODY float widen(ScalarType type, uint32_t bits) {
  return type == ScalarType::kFloat16 ? widen_fp16(bits) : std::bit_cast<float>(bits << 16);
}

SHARDWRIGHT_BODY uint32_t narrow(ScalarType type, float low, float high) {
  return type == ScalarType::kFloat16 ? narrow_to_fp16(low, high) : narrow_to_bf16(low, high);
}

SHARDWRIGHT_BODY std::byte* address_in(const Matrix& matrix, int64_t row, int64_t column) {
  return matrix.data + row * matrix.row_bytes + column * matrix.column_bytes;
}

SHARDWRIGHT_BODY float load_value(const Matrix& matrix, int64_t row, int64_t column) {
  const std::byte* address = address_in(matrix, row, column);
  return matrix.type == ScalarType::kFloat32 ? load_as<float>(address)
                                             : widen(matrix.type, load_as<uint16_t>(address));
}

// Four columns of a row, from a multiple of 4. A row's last may have fewer.
struct alignas(16) Quad {
  float value[4];
};

SHARDWRIGHT_BODY Quad load_quad(const Matrix& matrix, int64_t row, int64_t column,
                                int64_t columns) {
  Quad quad = {};
  if (!matrix.has_aligned_quads || column + 4 > columns) {
    SHARDWRIGHT_UNROLLED
    for (int i = 0; i < 4; ++i) {
      if (column + i < columns) quad.value[i] = load_value(matrix, row, column + i);
    }
  } else if (matrix.type == ScalarType::kFloat32) {
    const auto words = load_as<Words<4>>(address_in(matrix, row, column));
    SHARDWRIGHT_UNROLLED
    for (int i = 0; i < 4; ++i) quad.value[i] = std::bit_cast<float>(words.word[i]);
  } else {
    const auto words = load_as<Words<2>>(address_in(matrix, row, column));
    SHARDWRIGHT_UNROLLED
    for (int i = 0; i < 4; ++i) quad.value[i] = widen(matrix.type, words.word[i / 2] >> i % 2 * 16);
  }
  return quad;
}

SHARDWRIGHT_BODY void store_quad(const Matrix& matrix, int64_t row, int64_t column, int64_t columns,
                                 const Quad& quad) {
  std::byte* address = address_in(matrix, row, column);
  const bool is_whole = matrix.has_aligned_quads && column + 4 <= columns;
  if (matrix.type == ScalarType::kFloat32) {
    Words<4> words;
    SHARDWRIGHT_UNROLLED
    for (int i = 0; i < 4; ++i) words.word[i] = std::bit_cast<uint32_t>(quad.value[i]);
    if (is_whole) return store_as(address, words);
    SHARDWRIGHT_UNROLLED
    for (int i = 0; i < 4; ++i) {
      if (column + i < columns) store_as(address + i * matrix.column_bytes, quad.value[i]);
    }
    return;
  }
  const Words<2> words = {narrow(matrix.type, quad.value[0], quad.value[1]),
                          narrow(matrix.type, quad.value[2], quad.value[3])};
  if (is_whole) return store_as(address, words);
  SHARDWRIGHT_UNROLLED
  for (int i = 0; i < 4; ++i) {
    const auto half = static_cast<uint16_t>(words.word[i / 2] >> i % 2 * 16);
    if (column + i < columns) store_as(address + i * matrix.column_bytes, half);
  }
}

// A true division, as on the CPU: multiplying by the reciprocal would round differently.
SHARDWRIGHT_BODY void divide_for_mean(Quad& quad, float length) {
  if (length <= 1) return;
  SHARDWRIGHT_UNROLLED
  for (float& value : quad.value) value /= length;
}

}  // namespace shardwright::cuda
