// Turns row numbers into the addresses of resident rows.

#pragma once

#include <cstddef>
#include <cstdint>

#include "shardwright/core/tensor_view.h"
#include "shardwright/quant/resident_columns.h"

namespace shardwright {

// Zeros in any type and width.
const std::byte* zero_row();

// Writes an entry of `rows` for each of the int32 or int64 row numbers `ids`. One that is outside
// the table, or in a segment without memory, gets zero_row(), and 0 in `weights`. Returns how many
// were outside the table and not kPrunedId.
int64_t find_rows(const ResidentColumns& table, const TensorView& ids, const std::byte** rows,
                  float* weights);

}  // namespace shardwright
