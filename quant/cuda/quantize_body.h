// The quantizer. A few threads share a row: they find its range, one of them chooses the scale and
// bias, and then each writes whole 32-bit words, so that no two touch the same byte.

#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "shardwright/quant/cuda/operand_access.h"

namespace shardwright::cuda {

struct ValueRange {
  float low;
  float high;
  int32_t low_column;  // +0 and -0 are equal, and TorchRec's bias has the sign of the first.
  bool is_finite;

  SHARDWRIGHT_BODY void merge(const ValueRange& other) {
    if (other.low < low || (other.low == low && other.low_column < low_column)) {
      low = other.low;
      low_column = other.low_column;
    }
    high = fmaxf(high, other.high);
    is_finite = is_finite && other.is_finite;
  }
};

template <>
struct Shared<QuantizeKernel> {
  ValueRange ranges[kBlockThreads];
  uint32_t headers[QuantizeKernel::kRowsPerBlock];
};

SHARDWRIGHT_BODY bool is_finite(float value) { return fabsf(value) < INFINITY; }

SHARDWRIGHT_BODY float round_to_fp16(float value) { return widen_fp16(narrow_to_fp16(value, 0)); }

// As choose_scale() and write_scale().
SHARDWRIGHT_BODY uint32_t choose_header(int bits, const ValueRange& range) {
  const float bias = round_to_fp16(range.low);
  const float scale = round_to_fp16((range.high - bias) / static_cast<float>((1 << bits) - 1));
  return narrow_to_fp16(scale == 0 ? 1 : scale, bias);
}

// The stored bits of the shard's columns from `first` on, as many as fit a word.
SHARDWRIGHT_BODY uint32_t quantize_word(const QuantizeKernel& kernel, int bits, int64_t row,
                                        int64_t first, uint32_t header) {
  const float inverse_scale = 1 / widen_fp16(header);
  const float bias = widen_fp16(header >> 16);
  uint32_t word = 0;
  for (int i = 0; i * bits < 32 && first + i < kernel.columns; ++i) {
    const float value = load_value(kernel.values, row, kernel.first_column + first + i);
    if (bits == 32) return std::bit_cast<uint32_t>(value);
    const float code =
        fminf(fmaxf(rintf((value - bias) * inverse_scale), 0), static_cast<float>((1 << bits) - 1));
    word |= (bits == 16 ? narrow_to_fp16(value, 0) : static_cast<uint32_t>(code)) << i * bits;
  }
  return word;
}

// bits_per_value() indexes an array, which on a GPU would live in local memory.
SHARDWRIGHT_BODY int bits_of(DataType type) {
  constexpr uint64_t kPacked = [] {
    uint64_t packed = 0;
    for (int t = 0; t <= static_cast<int>(DataType::kFp32); ++t) {
      packed |= static_cast<uint64_t>(bits_per_value(static_cast<DataType>(t))) << 8 * t;
    }
    return packed;
  }();
  return static_cast<int>(kPacked >> 8 * static_cast<int>(type) & 0xff);
}

template <typename Block>
SHARDWRIGHT_BODY void run_block(const QuantizeKernel& kernel, Block& block) {
  constexpr int kLanes = QuantizeKernel::kThreadsPerRow;
  Shared<QuantizeKernel>& shared = block.shared;
  const int64_t first_row = block.index * QuantizeKernel::kRowsPerBlock;
  const int bits = bits_of(kernel.type);

  block.step([&](int thread) {
    const int64_t row = first_row + thread / kLanes;
    ValueRange range = {INFINITY, -INFINITY, 0, true};
    for (int c = thread % kLanes; row < kernel.rows && c < kernel.dim; c += kLanes) {
      const float value = load_value(kernel.values, row, c);
      range.merge({value, value, c, is_finite(value)});
    }
    shared.ranges[thread] = range;
  });
  block.step([&](int slot) {
    if (slot >= QuantizeKernel::kRowsPerBlock || first_row + slot >= kernel.rows) return;
    const int first_thread = slot * kLanes;
    ValueRange range = shared.ranges[first_thread];
    for (int lane = 1; lane < kLanes; ++lane) range.merge(shared.ranges[first_thread + lane]);
    // What must fit fp16: the scale and bias, or else the extreme values.
    const uint32_t header =
        bits <= 8 ? choose_header(bits, range) : narrow_to_fp16(range.low, range.high);
    shared.headers[slot] = header;
    const bool fits = is_finite(widen_fp16(header)) && is_finite(widen_fp16(header >> 16));
    if (!range.is_finite || (bits < 32 && !fits))
      atomic_min(kernel.first_bad_row, first_row + slot);
  });
  block.step([&](int thread) {
    const int64_t row = first_row + thread / kLanes;
    if (row >= kernel.rows) return;
    const uint32_t header = shared.headers[thread / kLanes];
    const int header_words = bits <= 8 ? 1 : 0;
    auto* out = reinterpret_cast<uint32_t*>(kernel.out + row * kernel.stride_bytes);
    for (int64_t w = thread % kLanes; w < kernel.stride_bytes / 4; w += kLanes) {
      const int64_t first = (w - header_words) * (32 / bits);
      store(out + w, first < 0 ? header : quantize_word(kernel, bits, row, first, header));
    }
  });
}

}  // namespace shardwright::cuda
