#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include <gtest/gtest.h>

#include "shardwright/core/half.h"
#include "shardwright/core/random.h"
#include "shardwright/quant/cpu/instruction_sets.h"
#include "shardwright/quant/cpu/quantize_rows.h"
#include "shardwright/quant/reference.h"
#include "shardwright/quant/resident_columns.h"
#include "shardwright/quant/row_codec.h"

namespace shardwright {
namespace {

using Bytes = std::vector<uint8_t>;

std::byte* raw(Bytes& bytes) { return reinterpret_cast<std::byte*>(bytes.data()); }

MutableTensorView as_row(Bytes& bytes) {
  return MutableTensorView::matrix(raw(bytes), ScalarType::kUInt8, 1, std::ssize(bytes));
}

// Empty if the row is refused.
Bytes quantized(DataType type, const std::vector<float>& values) {
  Bytes row(row_bytes(type, std::ssize(values)));
  return quantize_row(type, values, raw(row)) ? row : Bytes{};
}

TEST(RowCodec, StoresScaleBiasAndThenCodesFromTheLowestBits) {
  // In fp16, 1 is 0x3c00 and 2 is 0x4000.
  EXPECT_EQ(quantized(DataType::kInt8, {2, 257, 4.5, 5.5}),
            (Bytes{0, 0x3c, 0, 0x40, 0, 255, 2, 4}));
  EXPECT_EQ(quantized(DataType::kInt4, {2, 17, 5}), (Bytes{0, 0x3c, 0, 0x40, 0xf0, 0x03}));
  EXPECT_EQ(quantized(DataType::kInt2, {1, 3, 5, 7, 3}), (Bytes{0, 0x40, 0, 0x3c, 0b11100100, 1}));
  EXPECT_EQ(quantized(DataType::kFp16, {1, -2}), (Bytes{0, 0x3c, 0, 0xc0}));
  // A constant row gets scale 1, and the first zero gives the bias its sign.
  EXPECT_EQ(quantized(DataType::kInt8, {-0.0F, 0.0F}), (Bytes{0, 0x3c, 0, 0x80, 0, 0}));
  EXPECT_EQ(quantized(DataType::kInt8, {0.0F, -0.0F}), (Bytes{0, 0x3c, 0, 0, 0, 0}));
}

TEST(RowCodec, CopiesAnyColumnsToAnyPlace) {
  constexpr int64_t kDim = 11;
  for (const DataType type : kDataTypes) {
    Bytes from = quantized(type, {3, 1, 4, 1.5, 9, 2, 6, 5, 3.5, 8, 7});
    Bytes before = quantized(type, {-8, 2, -1, 7, 0, -5, 6, -3, 4, 8, -6});
    for (int64_t columns = 1; columns <= kDim; ++columns) {
      for (int64_t cut = 0; cut < (kDim - columns + 1) * (kDim - columns + 1); ++cut) {
        const ColumnCopy copy{type, cut / (kDim - columns + 1), cut % (kDim - columns + 1),
                              columns};
        Bytes to = before;
        copy_columns(copy, as_row(from), as_row(to));
        ASSERT_EQ(read_scale(type, raw(to)).scale, read_scale(type, raw(from)).scale);
        for (int64_t c = 0; c < kDim; ++c) {
          const int64_t i = c - copy.to_column;
          ASSERT_EQ(read_code(type, raw(to), c),
                    i >= 0 && i < columns ? read_code(type, raw(from), copy.from_column + i)
                                          : read_code(type, raw(before), c));
        }
      }
    }
  }
}

// Ordinary rows, and those that are nearly constant, tiny, full of ties or zeros, or too large.
std::vector<float> draw_row(Random& random, int64_t columns) {
  std::vector<float> row(columns);
  const int64_t kind = random.between(0, 5);
  const double scale = std::pow(10, random.between(-9, 5));
  for (float& value : row) {
    const double unit = 2 * random.unit() - 1;
    value = static_cast<float>(
        kind == 0   ? scale * (1 + 1e-4 * unit)
        : kind == 1 ? std::round(std::abs(unit) * 30) / 2
        : kind == 2 ? std::copysign(random.between(0, 1) * random.between(0, 1), unit)
                    : scale * unit);
  }
  if (random.chance(0.05))
    row[random.between(0, std::ssize(row) - 1)] = random.chance(0.5) ? NAN : INFINITY;
  return row;
}

TEST(QuantizeRows, GivesTheScalarBytesOnEveryInstructionSet) {
  for (const std::string& name : supported_instruction_sets()) {
    force_instruction_set(name);
    ASSERT_EQ(active_instruction_set(), name);
    Random random(1);
    for (int trial = 0; trial < 6000; ++trial) {
      std::vector<float> values = draw_row(random, random.between(1, 70));
      const ScalarType source =
          std::array{ScalarType::kFloat32, ScalarType::kFloat16, ScalarType::kBFloat16}[trial % 3];
      std::vector<uint16_t> halves(values.size());
      TensorView view = TensorView::matrix(view_of(values).data, source, 1, std::ssize(values));
      if (source != ScalarType::kFloat32) {
        view.data = reinterpret_cast<const std::byte*>(halves.data());
        for (int64_t c = 0; c < view.columns(); ++c) {
          halves[c] = (source == ScalarType::kFloat16 ? float_to_fp16 : float_to_bf16)(values[c]);
          values[c] = float_at(view, 0, c);
        }
      }
      for (const DataType type : kDataTypes) {
        Bytes row(row_bytes(type, view.columns()));
        if (quantize_rows(type, view, as_row(row), nullptr) == 0) row.clear();
        ASSERT_EQ(row, quantized(type, values))
            << name << " " << name_of(type) << " trial " << trial;
      }
    }
  }
}

TEST(QuantizeRows, KeepsRowsApartAndStopsAtTheFirstBadOne) {
  for (const std::string& name : supported_instruction_sets()) {
    force_instruction_set(name);
    Random random(2);
    for (int trial = 0; trial < 300; ++trial) {
      const DataType type = kDataTypes[trial % kDataTypes.size()];
      const int64_t rows = random.between(1, 40);
      const int64_t columns = random.between(1, 40);
      std::vector<float> values;
      Bytes expected;
      int64_t first_bad = -1;
      for (int64_t r = 0; r < rows; ++r) {
        const std::vector<float> row = draw_row(random, columns);
        const Bytes stored = quantized(type, row);
        values.insert(values.end(), row.begin(), row.end());
        if (stored.empty() && first_bad < 0) first_bad = r;
        if (first_bad < 0) expected.insert(expected.end(), stored.begin(), stored.end());
      }
      const int64_t width = row_bytes(type, columns);
      Bytes out(rows * width);
      ASSERT_EQ(
          quantize_rows(
              type, TensorView::matrix(view_of(values).data, ScalarType::kFloat32, rows, columns),
              MutableTensorView::matrix(raw(out), ScalarType::kUInt8, rows, width), nullptr),
          first_bad);
      out.resize(expected.size());
      ASSERT_EQ(out, expected) << name << " trial " << trial;
    }
  }
}

TEST(RowCodec, FindsAnInfinityInAnyColumnAndNothingInTheLargestValues) {
  constexpr int64_t kDim = 7;
  for (const DataType type : {DataType::kFp16, DataType::kFp32}) {
    const float largest = type == DataType::kFp16 ? 65504 : std::numeric_limits<float>::max();
    const int64_t bytes = code_bytes(type, 1);
    for (int64_t column = 0; column < kDim; ++column) {
      Bytes row = quantized(type, std::vector<float>(kDim, column % 2 == 0 ? largest : -largest));
      EXPECT_EQ(find_non_finite_row(type, as_row(row), kDim), -1);
      const uint32_t infinity = type == DataType::kFp16 ? 0x7c00 : 0x7f800000;
      std::memcpy(&row[column * bytes], &infinity, bytes);
      EXPECT_EQ(find_non_finite_row(type, as_row(row), kDim), 0);
    }
  }
}

TEST(Routing, IdsPast32BitsFindTheirShard) {
  std::vector<RowSegment> segments;
  for (int64_t shard = 0; shard < 7; ++shard) {
    segments.push_back({shard * 1'250'000'000});
    for (const RowSegment& segment : segments) {
      EXPECT_EQ(&find_segment(segments, segment.first_row), &segment);
      EXPECT_EQ(&find_segment(segments, segment.first_row + 1'249'999'999), &segment);
    }
  }
  constexpr int64_t kId = (int64_t{1} << 32) + 5;
  EXPECT_EQ(&find_segment(segments, kId), &segments[3]);
  EXPECT_EQ(kId - find_segment(segments, kId).first_row, 544'967'301);
}

TEST(Comparison, TellsRoundingFromErrors) {
  const ReferenceOutput expected{"ebc/t", 2, {{1, 1e-5, 1}, {2, 1e-5, 2}}};
  const auto compare = [&](const std::vector<float>& values, int64_t columns = 2) {
    const TensorView view = TensorView::matrix(view_of(values).data, ScalarType::kFloat32,
                                               std::ssize(values) / columns, columns);
    const Comparison result = compare_output(expected, {"ebc/t", view});
    return std::pair(result.not_identical, result.out_of_bound);
  };
  using Counts = std::pair<int64_t, int64_t>;
  EXPECT_EQ(compare({1, 2}), Counts(0, 0));
  EXPECT_EQ(compare({1, std::nextafter(2.0F, 3.0F)}), Counts(1, 0));
  EXPECT_EQ(compare({1.0001F, 2}), Counts(1, 1));
  EXPECT_EQ(compare({NAN, INFINITY}), Counts(2, 2));
  EXPECT_EQ(compare({1, 2}, 1), Counts(1, 1));
}

}  // namespace
}  // namespace shardwright
