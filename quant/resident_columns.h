// What a lookup reads: some columns of a table, for all of its rows.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/core/id_space.h"
#include "shardwright/core/row_format.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright {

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

// For a process that holds only rows [first_row, first_row + rows) of a table.
inline std::vector<RowSegment> segments_of_one_shard(int64_t first_row, int64_t rows,
                                                     int64_t table_rows, const std::byte* memory) {
  const std::array<RowSegment, 3> all = {{{0}, {first_row, memory}, {first_row + rows}}};
  return {all.begin() + (first_row > 0 ? 0 : 1),
          all.end() - (first_row + rows < table_rows ? 0 : 1)};
}

// Some columns of a table, for all of its rows.
struct StoredShape {
  DataType type = DataType::kInt8;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride_bytes = 0;
};

// It does not own the memory.
struct ResidentColumns : StoredShape {
  std::vector<RowSegment> segments;  // Ascending from row 0; several if row-wise. None is empty.
};

}  // namespace shardwright
