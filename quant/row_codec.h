// Scalar reading and writing of the stored rows of core/row_format.h. Rows need no alignment.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "shardwright/core/row_format.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright {

// A stored value is code * scale + bias. For the float types the code is the value itself.
struct RowScale {
  float scale = 1;
  float bias = 0;
};

RowScale read_scale(DataType type, const std::byte* row);
float read_code(DataType type, const std::byte* row, int64_t column);

// TorchRec's rule for a row's scale and bias, both already rounded to fp16. They are infinite if
// they overflow it. Of +0 and -0, `minimum` must be the first in the row.
RowScale choose_scale(DataType type, float minimum, float maximum);
void write_scale(RowScale scale, std::byte* row);

// Packs one code per byte into the type's bits. Spare bits of the last byte are zero.
void pack_codes(DataType type, std::span<const uint8_t> codes, std::byte* out);

// The quantizer as a plain loop, which is the oracle for the fast one. Writes row_bytes(). Returns
// false if the row has NaN or infinity, or overflows fp16.
bool quantize_row(DataType type, std::span<const float> values, std::byte* row);

// Of uint8 [rows, width] stored rows, the first with NaN or infinity in it, or -1.
int64_t find_non_finite_row(DataType type, const TensorView& rows, int64_t columns);

// Copies columns between two sets of uint8 stored rows, along with each row's scale and bias. Any
// cut works: codes are shifted when it falls inside a byte. Other columns of `to` are kept.
struct ColumnCopy {
  DataType type = DataType::kInt8;
  int64_t from_column = 0;
  int64_t to_column = 0;
  int64_t columns = 0;
};
void copy_columns(const ColumnCopy& copy, const TensorView& from, const MutableTensorView& to);

}  // namespace shardwright
