// What a lookup reads: some columns of a table, for all of its rows.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shardwright/core/row_format.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright {

// The id, and the entry of a remapping, of a row that was pruned away. It adds nothing.
inline constexpr int64_t kPrunedId = -1;

// Rows from `first_row` up to the next segment's, in one shard's memory.
struct RowSegment {
  int64_t first_row = 0;
  const std::byte* rows = nullptr;  // Null if another process holds them: then they add nothing.
};

// The segment that holds `row`. Ids are random, so it searches without branching on them.
inline const RowSegment& find_segment(std::span<const RowSegment> segments, int64_t row) {
  const RowSegment* first = segments.data();
  for (size_t count = segments.size(); count > 1; count -= count / 2) {
    first += count / 2 & -static_cast<size_t>(first[count / 2].first_row <= row);
  }
  return *first;
}

// It does not own the memory.
struct ResidentColumns {
  DataType type = DataType::kInt8;
  int64_t columns = 0;
  int64_t row_stride_bytes = 0;
  std::vector<RowSegment> segments;     // Ascending from row 0; several if row-wise. None is empty.
  int64_t id_count = 0;                 // Valid ids are below this.
  std::optional<TensorView> remapping;  // [id_count] rows, or kPrunedId.
};

}  // namespace shardwright
