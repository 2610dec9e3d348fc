// 16-bit floats, row sizes, arithmetic, views, memory and wording.

#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include <gtest/gtest.h>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/error.h"
#include "shardwright/core/half.h"
#include "shardwright/core/row_format.h"
#include "shardwright/core/tensor_view.h"
#include "shardwright/core/text.h"

namespace shardwright {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct HalfFormat {
  int mantissa_bits;
  int bias;
  float (*widen)(uint16_t);
  uint16_t (*narrow)(float);

  int infinity() const { return (2 * bias + 1) << mantissa_bits; }

  // By the definition in IEEE 754. Infinity's bits give the value one step past the largest.
  double value_of(int bits) const {
    const int exponent = bits >> mantissa_bits;
    const int mantissa = bits % (1 << mantissa_bits);
    return std::ldexp(mantissa + (exponent > 0 ? 1 << mantissa_bits : 0),
                      std::max(exponent, 1) - bias - mantissa_bits);
  }
};

constexpr HalfFormat kHalfFormats[] = {{10, 15, fp16_to_float, float_to_fp16},
                                       {7, 127, bf16_to_float, float_to_bf16}};

TEST(Half, EveryFiniteValueAndEveryTieConvertsExactly) {
  for (const HalfFormat& format : kHalfFormats) {
    for (int bits = 0; bits < format.infinity(); ++bits) {
      const auto value = static_cast<float>(format.value_of(bits));
      const auto tie = static_cast<float>((format.value_of(bits) + format.value_of(bits + 1)) / 2);
      ASSERT_EQ(format.widen(bits), value);
      ASSERT_EQ(std::bit_cast<uint32_t>(format.widen(bits | 0x8000)),
                std::bit_cast<uint32_t>(-value));
      ASSERT_EQ(format.narrow(value), bits);
      ASSERT_EQ(format.narrow(-value), bits | 0x8000);
      ASSERT_EQ(format.narrow(std::nextafter(tie, 0.0F)), bits);
      ASSERT_EQ(format.narrow(tie), bits + bits % 2);
      ASSERT_EQ(format.narrow(std::nextafter(tie, kInfinity)), bits + 1);
    }
  }
}

TEST(Half, InfinityAndNanKeepTheirKind) {
  for (const HalfFormat& format : kHalfFormats) {
    EXPECT_EQ(format.widen(format.infinity()), kInfinity);
    EXPECT_EQ(format.narrow(-kInfinity), format.infinity() | 0x8000);
    EXPECT_EQ(format.narrow(std::numeric_limits<float>::max()), format.infinity());
    for (const uint32_t nan : {0x7f800001U, 0x7fc00000U, 0xffffffffU}) {
      EXPECT_TRUE(std::isnan(format.widen(format.narrow(std::bit_cast<float>(nan))))) << nan;
    }
  }
  EXPECT_TRUE(fp16_is_finite(float_to_fp16(-65504)));
  EXPECT_FALSE(fp16_is_finite(float_to_fp16(-70000)));
}

TEST(RowFormat, SizesAreTorchRecs) {
  EXPECT_EQ(row_bytes(DataType::kInt8, 128), 132);
  EXPECT_EQ(checkpoint_row_bytes(DataType::kInt8, 128), 144);
  EXPECT_EQ(row_bytes(DataType::kInt4, 5), 7);
  EXPECT_EQ(row_bytes(DataType::kInt2, 5), 6);
  EXPECT_EQ(row_bytes(DataType::kFp16, 5), 10);
  EXPECT_EQ(checkpoint_row_bytes(DataType::kFp32, 4), 16);
}

TEST(Arithmetic, SaturatesAtTheTop) {
  EXPECT_EQ(ceil_div(kUnlimited, 2), int64_t{1} << 62);
  EXPECT_EQ(saturating_add(kUnlimited - 3, 2), kUnlimited - 1);
  EXPECT_EQ(saturating_add(kUnlimited - 3, 4), kUnlimited);
  EXPECT_EQ(saturating_mul(int64_t{1} << 32, int64_t{1} << 31), kUnlimited);
  EXPECT_EQ(round_up(kUnlimited, 64), kUnlimited);
  EXPECT_EQ(round_up(65, 64), 128);
  EXPECT_EQ(even_cut(kUnlimited, 3, 3), kUnlimited);
}

TEST(TensorView, CopiesFollowStrides) {
  const std::vector<int32_t> numbers = {1, 2, 3, 4, 5, 6};
  const TensorView matrix = TensorView::matrix(view_of(numbers).data, ScalarType::kInt32, 2, 3);
  const auto packed = [](const TensorView& view) {
    const Tensor copy = contiguous_copy(view);
    return std::vector(copy.view.as<int32_t>(), copy.view.as<int32_t>() + copy.view.size());
  };
  const TensorView transposed{matrix.data, matrix.type, 2, {3, 2}, {1, 3}};
  EXPECT_EQ(packed(matrix.slice_rows(1, 1)), (std::vector{4, 5, 6}));
  EXPECT_EQ(packed(matrix.slice_columns(1, 2)), (std::vector{2, 3, 5, 6}));
  EXPECT_EQ(packed(matrix.slice_columns(2, 1)), (std::vector{3, 6}));
  EXPECT_EQ(packed(transposed), (std::vector{1, 4, 2, 5, 3, 6}));
  EXPECT_EQ(packed(transposed.row(1)), (std::vector{2, 5}));
  EXPECT_EQ(index_at(transposed, 2, 1), 6);
  EXPECT_EQ(describe_tensor(transposed.row(1)), "int32 [2]");

  const Tensor target = contiguous_copy(matrix);
  copy_elements(matrix.slice_columns(0, 2), target.view.slice_columns(1, 2));
  EXPECT_EQ(packed(target.view), (std::vector{1, 1, 2, 4, 4, 5}));
}

TEST(HostDevice, GivesAlignedMemoryOrAnError) {
  for (const int64_t bytes : {0, 1, 4097, (2 << 20) + 1}) {
    const Memory memory = host_device().allocate(bytes);
    ASSERT_NE(memory, nullptr);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.get()) % 64, 0);
    std::memset(memory.get(), 1, bytes);
  }
  EXPECT_GT(host_device().available_bytes(), 0);
  EXPECT_THROW(host_device().allocate(kUnlimited), Error);
}

TEST(Text, NamesCannotDriveATerminal) {
  EXPECT_EQ(in_quotes("表\x1b[2J\n\u009b"), "'表\\x1b[2J\\x0a\\u009b'");
  EXPECT_EQ(in_quotes(std::string(199, 'a') + "表"), "'" + std::string(199, 'a') + "...'");
}

TEST(Text, SizesAndCounts) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(int64_t{3} << 29), "1.50 GiB");
  EXPECT_EQ(format_bytes((1 << 20) - 1), "1.00 MiB");
  EXPECT_EQ(format_bytes(kUnlimited), "8.00 EiB");
  EXPECT_EQ(counted(1, "rank") + ", " + counted(0, "rank"), "1 rank, 0 ranks");
}

TEST(Text, SuggestsOnlyNearWords) {
  const std::string_view words[] = {"ranks", "shards", "mean"};
  EXPECT_EQ(did_you_mean("Shard", words), " (did you mean 'shards'?)");
  EXPECT_EQ(did_you_mean("placement", words), "");
  EXPECT_EQ(did_you_mean("ranks", {}), "");
  EXPECT_EQ(parse_enum<DataType>("fp16"), DataType::kFp16);
  EXPECT_FALSE(parse_enum<DataType>("fp1"));
}

}  // namespace
}  // namespace shardwright
