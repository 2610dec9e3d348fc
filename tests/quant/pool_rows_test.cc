// The lookup kernel gives the bits of the formula in its header, whichever way it takes.

#include "shardwright/quant/cpu/pool_rows.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "shardwright/core/random.h"
#include "shardwright/quant/cpu/instruction_sets.h"
#include "shardwright/quant/row_codec.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace shardwright {
namespace {

struct Bags {
  DataType type;
  int columns;
  std::vector<std::vector<std::byte>> rows;
  std::vector<float> weights;  // Empty, or beside the rows.
  std::vector<int32_t> ends;   // Empty if each row is a bag.
  bool is_mean = false;

  int count() const { return static_cast<int>(ends.empty() ? rows.size() : ends.size()); }
  int end(int bag) const { return ends.empty() ? bag + 1 : bag < 0 ? 0 : ends[bag]; }
  float divisor(int bag) const {
    return is_mean ? static_cast<float>(std::max(end(bag) - end(bag - 1), 1)) : 1;
  }
};

// Scales go from fp16's subnormals to near its largest number.
Bags draw_bags(Random& random) {
  Bags bags{
      kDataTypes[random.between(0, kDataTypes.size() - 1)],
      static_cast<int>(random.chance(0.5) ? 64 * random.between(1, 6) : random.between(1, 400))};
  int32_t rows = 0;
  if (random.chance(0.2)) {
    rows = static_cast<int32_t>(random.between(1, 5));
  } else {
    bags.ends.resize(random.between(1, 4));
    for (int32_t& end : bags.ends) end = rows += static_cast<int32_t>(random.between(0, 12));
    bags.is_mean = random.chance(0.3);
    if (random.chance(0.3)) bags.weights.resize(rows);
  }
  for (float& weight : bags.weights) weight = static_cast<float>(random.unit() * 4 - 2);
  for (int r = 0; r < rows; ++r) {
    const double size = std::exp2(random.between(-20, 14));
    std::vector<float> values(bags.columns);
    for (float& value : values) value = static_cast<float>((random.unit() - 0.5) * size);
    std::vector<std::byte>& row =
        bags.rows.emplace_back(row_bytes(bags.type, bags.columns) + kRowOverreadBytes);
    EXPECT_TRUE(quantize_row(bags.type, values, row.data()));
  }
  return bags;
}

std::vector<float> by_formula(const Bags& bags) {
  const bool fuses = kernels_fuse_multiply_add();
  std::vector<float> pooled;
  for (int bag = 0; bag < bags.count(); ++bag) {
    for (int column = 0; column < bags.columns; ++column) {
      float sum = 0;
      float biases = 0;
      for (int r = bags.end(bag - 1); r < bags.end(bag); ++r) {
        const float weight = bags.weights.empty() ? 1 : bags.weights[r];
        const auto [scale, bias] = read_scale(bags.type, bags.rows[r].data());
        const float code = read_code(bags.type, bags.rows[r].data(), column);
        sum = fuses ? std::fma(code, weight * scale, sum) : code * (weight * scale) + sum;
        biases += weight * bias;
      }
      pooled.push_back((sum + biases) / bags.divisor(bag));
    }
  }
  return pooled;
}

// Where the results go within a larger matrix, whose rows start `margin` columns before theirs.
struct Place {
  Streaming streaming = Streaming::kNone;
  int64_t margin = 0;
  int64_t stride = 0;
};

Place draw_place(const Bags& bags, Random& random) {
  const auto streaming = static_cast<Streaming>(random.between(0, 2));
  const int64_t step = streaming == Streaming::kNone ? 1 : streaming == Streaming::kQuads ? 4 : 16;
  const int64_t margin = step * random.between(0, 4);
  return {streaming, margin, round_up(margin + bags.columns, step) + step * random.between(0, 3)};
}

// Fails if the kernel writes outside its columns.
std::vector<float> by_kernel(const Bags& bags, const Place& place) {
  constexpr float kUntouched = -12345;
  const Tensor matrix = Tensor::matrix(ScalarType::kFloat32, bags.count() + 1, place.stride);
  const std::span all(matrix.view.as<float>(), matrix.view.size());
  std::ranges::fill(all, kUntouched);
  std::byte* const out = matrix.view.at(0, place.margin);
  const int64_t stride_bytes = 4 * place.stride;
  std::vector<const std::byte*> rows(bags.rows.size() + kRowLookahead);
  std::ranges::transform(bags.rows, rows.begin(), [](const auto& row) { return row.data(); });
  std::vector<BagSlot> slots(bags.count() + kBagLookahead);
  for (int bag = 0; bag < bags.count(); ++bag)
    slots[bag] = {out + bag * stride_bytes, bags.end(bag), bags.divisor(bag)};
  const BagRun run{.rows = rows.data(),
                   .weights = bags.weights.empty() ? nullptr : bags.weights.data(),
                   .bags = bags.ends.empty() ? nullptr : slots.data(),
                   .out = out,
                   .out_stride_bytes = stride_bytes,
                   .end_row = static_cast<int32_t>(bags.rows.size()),
                   .bag_count = bags.count(),
                   .type = bags.type,
                   .output_type = ScalarType::kFloat32,
                   .column_end = bags.columns,
                   .streaming = place.streaming};
  pool_rows({&run, 1});
  std::vector<float> pooled;
  for (int bag = 0; bag < bags.count(); ++bag) {
    for (float& value : all.subspan(bag * place.stride + place.margin, bags.columns))
      pooled.push_back(std::exchange(value, kUntouched));
  }
  EXPECT_EQ(std::ranges::count(all, kUntouched), std::ssize(all));
  return pooled;
}

void expect_formula_on_every_instruction_set() {
  for (const std::string& name : supported_instruction_sets()) {
    force_instruction_set(name);
    for (int seed = 0; seed < 600; ++seed) {
      Random random(seed);
      const Bags bags = draw_bags(random);
      ASSERT_EQ(by_kernel(bags, draw_place(bags, random)), by_formula(bags))
          << name << ", seed " << seed;
    }
  }
  force_instruction_set(supported_instruction_sets().front());
}

TEST(PoolRows, FollowsItsFormulaOnEveryInstructionSet) {
  expect_formula_on_every_instruction_set();
}

TEST(PoolRows, CopiesStoredRowsAndClearsTheirPadding) {
  for (int seed = 0; seed < 100; ++seed) {
    Random random(seed);
    const Bags bags = draw_bags(random);
    const int64_t bytes = row_bytes(bags.type, bags.columns);
    const auto count = static_cast<int32_t>(bags.rows.size());
    std::vector<const std::byte*> rows(count + kRowLookahead);
    std::vector<std::byte> expected;
    for (int r = 0; r < count; ++r) {
      rows[r] = bags.rows[r].data();
      expected.insert(expected.end(), rows[r], rows[r] + bytes);
      expected.resize(round_up(std::ssize(expected), 4));
    }
    expected.push_back(std::byte{7});
    std::vector<std::byte> copied(expected.size(), std::byte{7});
    const BagRun run{.rows = rows.data(),
                     .out = copied.data(),
                     .out_stride_bytes = round_up(bytes, 4),
                     .end_row = count,
                     .bag_count = count,
                     .type = bags.type,
                     .output_type = ScalarType::kUInt8,
                     .column_end = bags.columns};
    pool_rows({&run, 1});
    ASSERT_EQ(copied, expected) << "seed " << seed;
  }
}

#ifdef __x86_64__
// As after torch.set_flush_denormal(True).
TEST(PoolRows, FollowsItOnAThreadThatFlushesSubnormals) {
  const unsigned before = _mm_getcsr();
  for (const unsigned flags : {0x8000U, 0x8040U}) {  // Results, and then inputs too.
    _mm_setcsr(before | flags);
    expect_formula_on_every_instruction_set();
  }
  _mm_setcsr(before);
}
#endif

}  // namespace
}  // namespace shardwright
