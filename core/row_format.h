// How one row of a quantized table is stored. All of it is little-endian.
//
//   INT8, INT4, INT2   fp16 scale, fp16 bias, then unsigned codes; value = code * scale + bias.
//                      Within a byte the lowest column takes the lowest bits. A scale may be
//                      negative.
//   FP16, FP32         the values alone.
//
// For example, five INT4 columns take 4 + 3 = 7 bytes. TorchRec's checkpoints pad that to 16; in
// memory it is padded to the rank's row alignment, to 8 on a CPU.

#pragma once

#include <array>
#include <cstdint>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/enum_names.h"

namespace shardwright {

enum class DataType { kInt8, kInt4, kInt2, kFp16, kFp32 };
constexpr auto enum_names(DataType) { return std::array{"INT8", "INT4", "INT2", "FP16", "FP32"}; }

// Smallest first.
inline constexpr std::array kDataTypes = {DataType::kInt2, DataType::kInt4, DataType::kInt8,
                                          DataType::kFp16, DataType::kFp32};

constexpr int bits_per_value(DataType type) {
  return std::array{8, 4, 2, 16, 32}[static_cast<size_t>(type)];
}

constexpr bool has_scale_and_bias(DataType type) { return bits_per_value(type) <= 8; }

constexpr int64_t header_bytes(DataType type) { return has_scale_and_bias(type) ? 4 : 0; }

constexpr int64_t code_bytes(DataType type, int64_t columns) {
  return ceil_div(columns * bits_per_value(type), 8);
}

// Without padding.
constexpr int64_t row_bytes(DataType type, int64_t columns) {
  return header_bytes(type) + code_bytes(type, columns);
}

// The width of `weight` in an unsplit checkpoint.
constexpr int64_t checkpoint_row_bytes(DataType type, int64_t columns) {
  return round_up(row_bytes(type, columns), 16);
}

}  // namespace shardwright
