#include "shardwright/quant/cpu/quantize_rows.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "shardwright/core/half.h"
#include "shardwright/quant/cpu/fp16_targets.h"
#include "shardwright/quant/row_codec.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/cpu/quantize_rows.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shardwright::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr size_t kLanes = hn::MaxLanes(kFloats);

using Halves = hn::Rebind<hwy::float16_t, Floats>;
using Bytes = hn::Rebind<uint8_t, Floats>;

// The least magnitude that rounds to infinity in fp16.
constexpr float kFp16Overflow = 65520;

// A block is read twice, and the CPU fetches nothing by itself during the second pass.
constexpr int64_t kPrefetchBytes = 4096;

void prefetch_row(const std::byte* row, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += 64) __builtin_prefetch(row + offset);
}

// Quantizes kLanes rows at a time. A row's scale takes two divisions and two roundings, one after
// another, so they are done for all the rows at once, a row to a lane.
class BlockQuantizer {
 public:
  BlockQuantizer(DataType type, size_t columns)
      : type_(type),
        columns_(columns),
        width_(std::max(columns, kLanes)),
        top_(has_scale_and_bias(type) ? static_cast<float>((1 << bits_per_value(type)) - 1) : 0),
        staged_(kLanes * width_),
        narrowed_(width_) {}

  // Takes at most kLanes rows. Returns how many come before the first that cannot be stored.
  size_t load(const TensorView& values) {
    const auto count = static_cast<size_t>(values.rows());
    size_t finite = 0;
    for (; finite < count; ++finite) {
      rows_[finite] = as_floats(values.type, values.at(static_cast<int64_t>(finite)), finite);
      if (!find_range(finite)) break;
    }
    if (type_ == DataType::kFp32) return finite;
    const Vector minimum = hn::LoadU(kFloats, minima_.data());
    const Vector maximum = hn::LoadU(kFloats, maxima_.data());
    const auto fits = has_scale_and_bias(type_) ? choose_scales(minimum, maximum)
                                                : hn::And(fits_fp16(minimum), fits_fp16(maximum));
    const intptr_t first = hn::FindFirstTrue(kFloats, hn::Not(fits));
    return first < 0 ? finite : std::min(finite, static_cast<size_t>(first));
  }

  void store(size_t r, std::byte* out) {
    const float* row = rows_[r];
    if (type_ == DataType::kFp32) {
      std::memcpy(out, row, columns_ * sizeof(float));
    } else if (type_ == DataType::kFp16) {
      for_each_vector([&](size_t c) HWY_ATTR {
        hn::StoreU(hn::DemoteTo(Halves(), hn::LoadU(kFloats, row + c)), Halves(), &narrowed_[c]);
      });
      std::memcpy(out, narrowed_.data(), columns_ * sizeof(hwy::float16_t));
    } else {
      std::memcpy(out, &stored_scales_[r], sizeof(hwy::float16_t));
      std::memcpy(out + sizeof(hwy::float16_t), &stored_biases_[r], sizeof(hwy::float16_t));
      store_codes(r, out + header_bytes(type_));
    }
  }

  QuantizationError error(size_t r) const {
    Vector errors = hn::Zero(kFloats);
    Vector squares = hn::Zero(kFloats);
    for (size_t c = 0; c < columns_; c += kLanes) {
      const size_t count = std::min(kLanes, columns_ - c);
      const Vector value = hn::LoadN(kFloats, rows_[r] + c, count);
      const Vector miss =
          hn::IfThenElseZero(hn::FirstN(kFloats, count), hn::Sub(value, restored(r, value)));
      errors = hn::MulAdd(miss, miss, errors);
      squares = hn::MulAdd(value, value, squares);
    }
    return {hn::ReduceSum(kFloats, errors), hn::ReduceSum(kFloats, squares)};
  }

 private:
  // Calls body(column) for each vector of a row. The last two may overlap.
  template <typename Body>
  HWY_INLINE void for_each_vector(const Body& body) const {
    const size_t last = width_ - kLanes;
    for (size_t c = 0; c < last; c += kLanes) body(c);
    body(last);
  }

  // The row itself, or else a copy. One that is narrower than a vector is padded with its first
  // value, which changes neither its range nor whether it is finite.
  const float* as_floats(ScalarType type, const std::byte* row, size_t r) {
    const auto* floats = reinterpret_cast<const float*>(row);
    if (type == ScalarType::kFloat32 && columns_ == width_) return floats;
    float* copy = &staged_[r * width_];
    if (type == ScalarType::kFloat16 && SHARDWRIGHT_EMULATES_FP16) {
      std::transform(reinterpret_cast<const uint16_t*>(row),
                     reinterpret_cast<const uint16_t*>(row) + columns_, copy, fp16_to_float);
    } else if (type == ScalarType::kFloat16) {
      widen(reinterpret_cast<const hwy::float16_t*>(row), copy);
    } else if (type == ScalarType::kBFloat16) {
      widen(reinterpret_cast<const hwy::bfloat16_t*>(row), copy);
    } else {
      hn::StoreU(hn::LoadNOr(hn::Set(kFloats, *floats), kFloats, floats, columns_), kFloats, copy);
      return copy;
    }
    std::fill(copy + columns_, copy + width_, *copy);
    return copy;
  }

  template <typename Half>
  void widen(const Half* row, float* out) const {
    const hn::Rebind<Half, Floats> halves;
    for_each_vector([&](size_t c) HWY_ATTR {
      hn::StoreU(hn::PromoteTo(kFloats, hn::LoadN(halves, row + c, columns_ - c)), kFloats,
                 out + c);
    });
  }

  // Returns whether the row is finite.
  bool find_range(size_t r) {
    const float* row = rows_[r];
    Vector low = hn::LoadU(kFloats, row);
    Vector high = low;
    Vector poison = hn::Zero(kFloats);  // x - x is +0, unless x is NaN or infinite.
    for_each_vector([&](size_t c) HWY_ATTR {
      const Vector value = hn::LoadU(kFloats, row + c);
      low = hn::Min(low, value);
      high = hn::Max(high, value);
      poison = hn::Or(poison, hn::Sub(value, value));
    });
    if (!hn::AllFalse(kFloats, hn::IsNaN(poison))) return false;
    const float minimum = hn::ReduceMin(kFloats, low);
    minima_[r] =
        minimum == 0 ? *std::find(row, row + columns_, 0.0F) : minimum;  // Its sign counts.
    maxima_[r] = hn::ReduceMax(kFloats, high);
    return true;
  }

  static hn::Mask<Floats> fits_fp16(Vector values) {
    return hn::Lt(hn::Abs(values), hn::Set(kFloats, kFp16Overflow));
  }

  static Vector through_fp16(Vector values) {
    return hn::PromoteTo(kFloats, hn::DemoteTo(Halves(), values));
  }

  // choose_scale() of row_codec.h, in every lane. Returns those in which nothing overflows.
  hn::Mask<Floats> choose_scales(Vector minimum, Vector maximum) {
    const Vector one = hn::Set(kFloats, 1);
    const Vector bias = through_fp16(minimum);
    const Vector step = hn::Div(hn::Sub(maximum, bias), hn::Set(kFloats, top_));
    const Vector rounded = through_fp16(step);
    const Vector scale = hn::IfThenElse(hn::Eq(rounded, hn::Zero(kFloats)), one, rounded);
    hn::StoreU(bias, kFloats, biases_.data());
    hn::StoreU(scale, kFloats, scales_.data());
    hn::StoreU(hn::Div(one, scale), kFloats, inverses_.data());
    hn::StoreU(hn::DemoteTo(Halves(), minimum), Halves(), stored_biases_.data());
    hn::StoreU(hn::DemoteTo(Halves(), scale), Halves(), stored_scales_.data());
    return hn::And(fits_fp16(minimum), fits_fp16(step));
  }

  static HWY_INLINE auto encode(Vector values, float bias, float inverse, float top) {
    const Vector steps =
        hn::Mul(hn::Sub(values, hn::Set(kFloats, bias)), hn::Set(kFloats, inverse));
    return hn::NearestInt(hn::Clamp(steps, hn::Zero(kFloats), hn::Set(kFloats, top)));
  }

  void store_codes(size_t r, std::byte* out) {
    const bool in_place = type_ == DataType::kInt8 && columns_ == width_;
    auto* codes =
        in_place ? reinterpret_cast<uint8_t*>(out) : reinterpret_cast<uint8_t*>(narrowed_.data());
    // Copies, because the compiler must assume that a store of bytes changes the members.
    const auto code =
        [row = rows_[r], bias = biases_[r], inverse = inverses_[r], top = top_](size_t c)
            HWY_ATTR { return encode(hn::LoadU(kFloats, row + c), bias, inverse, top); };
    const size_t width = width_;
    size_t c = 0;
    for (; c + 4 * kLanes <= width; c += 4 * kLanes) {  // Four vectors narrow into one.
      const hn::Repartition<int16_t, Floats> shorts;
      const hn::Repartition<uint8_t, Floats> bytes;
      const auto low = hn::OrderedDemote2To(shorts, code(c), code(c + kLanes));
      const auto high = hn::OrderedDemote2To(shorts, code(c + 2 * kLanes), code(c + 3 * kLanes));
      hn::StoreU(hn::OrderedDemote2To(bytes, low, high), bytes, codes + c);
    }
    for (; c < width; c += kLanes) {
      const size_t first = std::min(c, width - kLanes);  // The last two may overlap.
      hn::StoreU(hn::DemoteTo(Bytes(), code(first)), Bytes(), codes + first);
    }
    if (!in_place) pack_codes(type_, {codes, columns_}, out);
  }

  // What a lookup of the stored values gives.
  Vector restored(size_t r, Vector values) const {
    if (type_ == DataType::kFp32) return values;
    if (type_ == DataType::kFp16) return through_fp16(values);
    return hn::MulAdd(hn::ConvertTo(kFloats, encode(values, biases_[r], inverses_[r], top_)),
                      hn::Set(kFloats, scales_[r]), hn::Set(kFloats, biases_[r]));
  }

  DataType type_;
  size_t columns_;
  size_t width_;
  float top_;  // The highest code.
  std::vector<float> staged_;
  std::vector<hwy::float16_t> narrowed_;  // One row's halves, or its codes a byte each.
  std::array<const float*, kLanes> rows_{};
  std::array<float, kLanes> minima_{}, maxima_{}, scales_{}, biases_{}, inverses_{};
  std::array<hwy::float16_t, kLanes> stored_scales_{}, stored_biases_{};
};

}  // namespace

// Flattened, or GCC makes a call for each vector.
HWY_FLATTEN int64_t quantize_all(DataType type, const TensorView& values,
                                 const MutableTensorView& out, QuantizationError* error) {
  BlockQuantizer quantizer(type, values.columns());
  const int64_t source_bytes = values.columns() * element_bytes(values.type);
  const int64_t lookahead = std::max<int64_t>(kPrefetchBytes / source_bytes, kLanes);
  for (int64_t first = 0; first < values.rows(); first += kLanes) {
    const int64_t count = std::min<int64_t>(kLanes, values.rows() - first);
    const auto good = static_cast<int64_t>(quantizer.load(values.slice_rows(first, count)));
    for (int64_t r = 0; r < good; ++r) {
      prefetch_row(values.at(std::min(first + r + lookahead, values.rows() - 1)), source_bytes);
      quantizer.store(r, out.at(first + r));
      if (error != nullptr) *error += quantizer.error(r);
    }
    if (good < count) return first + good;
  }
  return -1;
}

}  // namespace shardwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwright {

HWY_EXPORT(quantize_all);

int64_t quantize_rows(DataType type, const TensorView& values, const MutableTensorView& out,
                      QuantizationError* error) {
  return HWY_DYNAMIC_DISPATCH(quantize_all)(type, values, out, error);
}

}  // namespace shardwright
#endif
