// What the bodies of the lookup kernels share, apart from their arithmetic.

#pragma once

#include <cstdint>
#include <type_traits>

#include "shardwright/quant/cuda/operand_access.h"

namespace shardwright::cuda {

// Calls body(std::integral_constant<DataType, type>). A block has one type, so none diverges here.
template <typename Body>
SHARDWRIGHT_BODY void with_type(DataType type, const Body& body) {
  switch (type) {
    case DataType::kInt8:
      return body(std::integral_constant<DataType, DataType::kInt8>());
    case DataType::kInt4:
      return body(std::integral_constant<DataType, DataType::kInt4>());
    case DataType::kInt2:
      return body(std::integral_constant<DataType, DataType::kInt2>());
    case DataType::kFp16:
      return body(std::integral_constant<DataType, DataType::kFp16>());
    case DataType::kFp32:
      return body(std::integral_constant<DataType, DataType::kFp32>());
  }
}

// Calls body(type, id) as above, where the type of `id` is that of the task's ids.
template <typename Body>
SHARDWRIGHT_BODY void with_types(const LookupTask& task, const Body& body) {
  with_type(task.shard.type,
            // NOLINTNEXTLINE(bugprone-branch-clone): the two differ in their type.
            [&](auto type) { task.ids.is_wide ? body(type, int64_t()) : body(type, int32_t()); });
}

// If this is true, the block must return without reading a shard.
template <typename Block>
SHARDWRIGHT_BODY bool refuses_stale_graph(const ReloadGuard& guard, Faults* faults, Block& block) {
  if (guard.reloads == nullptr || load(guard.reloads) == guard.reloads_at_capture) return false;
  block.step([&](int thread) {
    if (thread == 0) report_malformed(faults, Faults::kStaleGraph);
  });
  return true;
}

// `offsets` is a LookupTask's.
SHARDWRIGHT_BODY int64_t first_id_of(const int64_t* offsets, int64_t bag) {
  return offsets == nullptr ? bag : load(offsets + bag);
}

// Null if the shard does not have it. Unsigned, so that one comparison turns away -1, bad ids and
// other shards' rows.
SHARDWRIGHT_BODY const std::byte* find_row(const ShardRows& shard, int64_t row) {
  const uint64_t own = static_cast<uint64_t>(row) - shard.first_row;
  return own < static_cast<uint64_t>(shard.rows) ? shard.data + own * shard.stride_bytes : nullptr;
}

// Reads the bag again, so that the loop that found a bad id need not remember which.
SHARDWRIGHT_BODY void report_bad_ids(const LookupTask& task, int64_t bag, Faults* faults) {
  const int64_t end = first_id_of(task.offsets, bag + 1);
  SHARDWRIGHT_ROLLED
  for (int64_t i = first_id_of(task.offsets, bag); i < end; ++i) {
    const int64_t id = load_index(task.ids, i);
    if (is_bad_id(id, task.shard.id_count)) report_bad_id(faults, task.output, bag, id);
  }
}

// Of threads that are dealt out `width` to a line.
struct Place {
  int64_t line;
  int column;
};

// The compiler turns this into a 32-bit division wherever the thread's number allows.
SHARDWRIGHT_BODY Place place_of(int64_t thread, int width) {
  const int64_t line = thread / width;
  return {line, static_cast<int>(thread - line * width)};
}

}  // namespace shardwright::cuda
