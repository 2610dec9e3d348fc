#include "shardwright/quant/row_codec.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "shardwright/core/half.h"

namespace shardwright {
namespace {

static_assert(std::endian::native == std::endian::little);

template <typename T>
T load(const std::byte* at, int64_t index) {
  T value;
  std::memcpy(&value, at + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void store(T value, std::byte* at, int64_t index) {
  std::memcpy(at + index * sizeof(T), &value, sizeof(T));
}

unsigned top_code(int bits) { return (1U << bits) - 1; }

unsigned get_bits(const std::byte* codes, int64_t column, int bits) {
  return std::to_integer<unsigned>(codes[column * bits / 8]) >> (column * bits % 8) &
         top_code(bits);
}

void set_bits(unsigned code, std::byte* codes, int64_t column, int bits) {
  const int64_t shift = column * bits % 8;
  std::byte& byte = codes[column * bits / 8];
  byte = (byte & ~static_cast<std::byte>(top_code(bits) << shift)) |
         static_cast<std::byte>(code << shift);
}

template <int kBits>
void pack(std::span<const uint8_t> codes, std::byte* out) {
  constexpr size_t kPerByte = 8 / kBits;
  const auto pack_byte = [&](size_t first, size_t count) {
    unsigned byte = 0;
    for (size_t i = 0; i < count; ++i) byte |= unsigned{codes[first + i]} << (i * kBits);
    *out++ = static_cast<std::byte>(byte);
  };
  size_t first = 0;
  for (; first + kPerByte <= codes.size(); first += kPerByte) pack_byte(first, kPerByte);
  if (first < codes.size()) pack_byte(first, codes.size() - first);
}

// Tests every float of a word at once: adding one to a full exponent carries into the sign.
template <typename Bits>
bool any_exponent_is_full(const std::byte* values, int64_t count, Bits exponent) {
  constexpr int64_t kPerWord = sizeof(uint64_t) / sizeof(Bits);
  constexpr uint64_t kEach = ~uint64_t{0} / std::numeric_limits<Bits>::max();
  const uint64_t exponents = kEach * exponent;
  const uint64_t ones = kEach << std::countr_zero(exponent);
  uint64_t carries = 0;
  int64_t i = 0;
  for (; i + kPerWord <= count; i += kPerWord) {
    carries |= (load<uint64_t>(values, i / kPerWord) & exponents) + ones;
  }
  for (; i < count; ++i) carries |= (load<Bits>(values, i) & exponents) + ones;
  return (carries & kEach << (8 * sizeof(Bits) - 1)) != 0;
}

// Most rows are too short to pay for a call to memcpy. The last two pieces may overlap.
template <int64_t kPiece = 16>
[[gnu::always_inline]] inline void copy_bytes(const std::byte* from, int64_t count, std::byte* to) {
  if (count < kPiece) {
    if constexpr (kPiece > 1) copy_bytes<kPiece / 2>(from, count, to);
    return;
  }
  for (int64_t i = 0; i < count - kPiece; i += kPiece) std::memcpy(to + i, from + i, kPiece);
  std::memcpy(to + count - kPiece, from + count - kPiece, kPiece);
}

}  // namespace

RowScale read_scale(DataType type, const std::byte* row) {
  if (!has_scale_and_bias(type)) return {};
  return {fp16_to_float(load<uint16_t>(row, 0)), fp16_to_float(load<uint16_t>(row, 1))};
}

float read_code(DataType type, const std::byte* row, int64_t column) {
  if (type == DataType::kFp32) return load<float>(row, column);
  if (type == DataType::kFp16) return fp16_to_float(load<uint16_t>(row, column));
  return static_cast<float>(get_bits(row + header_bytes(type), column, bits_per_value(type)));
}

RowScale choose_scale(DataType type, float minimum, float maximum) {
  const float bias = fp16_to_float(float_to_fp16(minimum));
  const auto top = static_cast<float>(top_code(bits_per_value(type)));
  const float scale = fp16_to_float(float_to_fp16((maximum - bias) / top));
  return {scale == 0 ? 1 : scale, bias};
}

void write_scale(RowScale scale, std::byte* row) {
  store(float_to_fp16(scale.scale), row, 0);
  store(float_to_fp16(scale.bias), row, 1);
}

void pack_codes(DataType type, std::span<const uint8_t> codes, std::byte* out) {
  if (type == DataType::kInt4) return pack<4>(codes, out);
  if (type == DataType::kInt2) return pack<2>(codes, out);
  std::memcpy(out, codes.data(), codes.size());
}

bool quantize_row(DataType type, std::span<const float> values, std::byte* row) {
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) return false;
  if (type == DataType::kFp32) {
    std::memcpy(row, values.data(), values.size_bytes());
    return true;
  }
  if (type == DataType::kFp16) {
    for (int64_t c = 0; c < std::ssize(values); ++c) store(float_to_fp16(values[c]), row, c);
    return !any_exponent_is_full<uint16_t>(row, std::ssize(values), 0x7c00);
  }
  const RowScale scale = choose_scale(type, std::ranges::min(values), std::ranges::max(values));
  if (!std::isfinite(scale.scale) || !std::isfinite(scale.bias)) return false;
  const auto top = static_cast<float>(top_code(bits_per_value(type)));
  std::vector<uint8_t> codes;
  for (const float value : values) {
    // Multiplying by the reciprocal, as TorchRec does, differs from dividing near ties.
    const float code = std::nearbyint((value - scale.bias) * (1 / scale.scale));
    codes.push_back(static_cast<uint8_t>(std::clamp(code, 0.0F, top)));
  }
  write_scale(scale, row);
  pack_codes(type, codes, row + header_bytes(type));
  return true;
}

int64_t find_non_finite_row(DataType type, const TensorView& rows, int64_t columns) {
  const auto find = [&](const auto& is_bad) -> int64_t {
    for (int64_t r = 0; r < rows.rows(); ++r) {
      if (is_bad(rows.data + r * rows.strides[0])) return r;
    }
    return -1;
  };
  if (has_scale_and_bias(type)) {
    return find(
        [](const std::byte* row) { return any_exponent_is_full<uint16_t>(row, 2, 0x7c00); });
  }
  return find([&](const std::byte* row) {
    return type == DataType::kFp16 ? any_exponent_is_full<uint16_t>(row, columns, 0x7c00)
                                   : any_exponent_is_full<uint32_t>(row, columns, 0x7f800000);
  });
}

void copy_columns(const ColumnCopy& copy, const TensorView& from, const MutableTensorView& to) {
  const int bits = bits_per_value(copy.type);
  const int64_t header = header_bytes(copy.type);
  const bool aligned = copy.from_column * bits % 8 == 0 && copy.to_column * bits % 8 == 0;
  const int64_t whole_bytes = aligned ? copy.columns * bits / 8 : 0;
  const int64_t first_loose_column = whole_bytes * 8 / bits;
  const int64_t from_offset = header + copy.from_column * bits / 8;
  const int64_t to_offset = header + copy.to_column * bits / 8;
  // Copies, because the compiler must assume that a store of bytes changes the views.
  const auto for_each_row = [source = from, target = to](const auto& body) {
    for (int64_t r = 0; r < source.rows(); ++r) {
      body(source.data + r * source.strides[0], target.data + r * target.strides[0]);
    }
  };
  for_each_row([=](const std::byte* source, std::byte* target) {
    if (header != 0) store(load<uint32_t>(source, 0), target, 0);
    copy_bytes(source + from_offset, whole_bytes, target + to_offset);
  });
  if (first_loose_column == copy.columns) return;
  for_each_row([&](const std::byte* source, std::byte* target) {
    for (int64_t c = first_loose_column; c < copy.columns; ++c) {
      set_bits(get_bits(source + header, copy.from_column + c, bits), target + header,
               copy.to_column + c, bits);
    }
  });
}

}  // namespace shardwright
