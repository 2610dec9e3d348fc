// Turns ids into the addresses of their rows: bounds, pruning and row shards.

#pragma once

#include <cstddef>
#include <cstdint>

#include "shardwright/core/tensor_view.h"
#include "shardwright/quant/resident_columns.h"

namespace shardwright {

// Zeros in any type and width.
const std::byte* zero_row();

// Writes an entry of `rows` for each of the int32 or int64 `ids`. An id that is pruned, out of
// range or held by another process gets zero_row(), and 0 in `weights`. Returns the number that
// were out of range.
int64_t find_rows(const ResidentColumns& table, const TensorView& ids, const std::byte** rows,
                  float* weights);

}  // namespace shardwright
