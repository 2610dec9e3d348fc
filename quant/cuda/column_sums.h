// The arithmetic of every lookup kernel: the formula of cpu/pool_rows.h, for the few columns of one
// bag that a thread owns.

#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "shardwright/quant/cuda/operand_access.h"

namespace shardwright::cuda {

// Converting an integer to a float runs at a fraction of the arithmetic rate, so a code is left
// where it lies in its word. There are two ways, and both are exact.
//
// With weights, the code becomes the mantissa of a power of two, chosen so that its lowest bit is
// worth 1, and the power is subtracted.
//
// Without them the subtraction is saved. A code at bit s of the low 24, read as a float, is
// code * 2^(s - 149). The scale is multiplied by 2^100, so a sum is 2^(s - 49) times the true one.
// A scale is an fp16, so no such sum overflows or leaves the normal range, and each is rounded just
// as the true one is. A weight could be any float, and would break that.
template <DataType kType, int kColumnCount, bool kIsWeighted>
class ColumnSums {
 public:
  static constexpr int kColumns = kColumnCount;
  static constexpr int kBits = bits_per_value(kType);
  static constexpr int kBytes = kColumns * kBits / 8;
  static constexpr int kHeaderBytes = header_bytes(kType);
  using Codes = Words<(kBytes + 3) / 4>;

  struct Row {
    Codes codes;
    uint32_t header;
  };

  // Negative for chunk 0 of a type with a scale and bias. Their sums are never stored.
  SHARDWRIGHT_BODY static int first_column_of(int chunk) {
    constexpr int kHeaderColumns = header_columns(kType);
    return chunk * kColumns - kHeaderColumns;
  }

  SHARDWRIGHT_BODY static Row fetch_chunk(const std::byte* row, int chunk) {
    return {read_codes(row + int64_t{chunk} * kBytes, FromGlobalMemory()), fetch_header(row)};
  }

  // Columns from a multiple of kColumns. They are aligned only if kColumns is 4.
  SHARDWRIGHT_BODY static Row fetch_quad(const std::byte* row, int quad) {
    return {read_codes(row + kHeaderBytes + int64_t{quad} * kBytes, FromGlobalMemory()),
            fetch_header(row)};
  }

  // The same from a copy of a row in shared memory.
  SHARDWRIGHT_BODY static Codes copied_quad(const std::byte* row, int quad) {
    return read_codes(row + kHeaderBytes + int64_t{quad} * kBytes,
                      [](const auto* address) { return *address; });
  }

  // The weight must be 1 unless kIsWeighted.
  SHARDWRIGHT_BODY void add(const Row& row, float weight = 1) {
    float scale = kIsScaledUp ? 0x1p100F : weight;
    if constexpr (kHeaderBytes > 0) {
      scale *= widen_fp16(row.header);
      biases_ += weight * widen_fp16(row.header >> 16);
    }
    SHARDWRIGHT_UNROLLED
    for (int c = 0; c < kColumns; ++c) {
      sums_[c] = fmaf(decode(row.codes.word[c * kBits / 32], c * kBits % 32), scale, sums_[c]);
    }
  }

  // The results of four columns from `first`, divided by `length` unless that is 0.
  SHARDWRIGHT_BODY Quad quad(int first, float length) const {
    Quad result;
    SHARDWRIGHT_UNROLLED
    for (int i = 0; i < 4; ++i) {
      const int place = (first + i) * kBits % 32 % kExactBits;
      result.value[i] = kIsScaledUp ? fmaf(sums_[first + i], power_of_two(49 - place), biases_)
                                    : sums_[first + i] + biases_;
    }
    divide_for_mean(result, length);
    return result;
  }

 private:
  static constexpr bool kIsScaledUp = kHeaderBytes > 0 && !kIsWeighted;
  static constexpr int kExactBits = 24;

  struct FromGlobalMemory {
    template <typename T>
    SHARDWRIGHT_BODY T operator()(const T* address) const {
      return load(address);
    }
  };

  template <typename Read>
  SHARDWRIGHT_BODY static Codes read_codes(const std::byte* address, const Read& read) {
    if constexpr (kBytes == 1) {
      return {read(reinterpret_cast<const uint8_t*>(address))};
    } else if constexpr (kBytes == 2) {
      return {read(reinterpret_cast<const uint16_t*>(address))};
    } else {
      return read(reinterpret_cast<const Codes*>(address));
    }
  }

  SHARDWRIGHT_BODY static uint32_t fetch_header(const std::byte* row) {
    return kHeaderBytes > 0 ? load_as<uint32_t>(row) : 0;
  }

  SHARDWRIGHT_BODY static float power_of_two(int exponent) {
    return std::bit_cast<float>(static_cast<uint32_t>(127 + exponent) << 23);
  }

  SHARDWRIGHT_BODY static float decode(uint32_t word, int shift) {
    if constexpr (kType == DataType::kFp32) {
      return std::bit_cast<float>(word);
    } else if constexpr (kType == DataType::kFp16) {
      return widen_fp16(word >> shift);
    } else if constexpr (kIsScaledUp) {
      const uint32_t low = shift < kExactBits ? word : word >> kExactBits;
      return std::bit_cast<float>(low & ((1U << kBits) - 1) << shift % kExactBits);
    } else {
      const uint32_t half = shift < 16 ? word : word >> 16;
      const float power = power_of_two(23 - shift % 16);
      const uint32_t mask = ((1U << kBits) - 1) << shift % 16;
      return std::bit_cast<float>(mask_and_set(half, mask, std::bit_cast<uint32_t>(power))) - power;
    }
  }

  float sums_[kColumns] = {};
  float biases_ = 0;
};

}  // namespace shardwright::cuda
