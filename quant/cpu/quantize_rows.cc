#include "shardwright/quant/cpu/quantize_rows.h"

#include <algorithm>
#include <cstring>
#include <span>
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

// Quantizes one row at a time from an fp32 copy of it. The copy is padded to whole vectors with the
// row's first value, which changes neither its range nor whether it is finite.
class RowQuantizer {
 public:
  RowQuantizer(DataType type, size_t columns)
      : type_(type),
        columns_(columns),
        values_(hwy::RoundUpTo(columns, kLanes)),
        restored_(values_.size()),
        codes_(values_.size()),
        halves_(values_.size()) {}

  void load(ScalarType type, const std::byte* row) {
    if (type == ScalarType::kFloat16 && SHARDWRIGHT_EMULATES_FP16) {
      std::ranges::transform(std::span(reinterpret_cast<const uint16_t*>(row), columns_),
                             values_.begin(), fp16_to_float);
    } else if (type == ScalarType::kFloat16) {
      widen(reinterpret_cast<const hwy::float16_t*>(row));
    } else if (type == ScalarType::kBFloat16) {
      widen(reinterpret_cast<const hwy::bfloat16_t*>(row));
    } else {
      std::memcpy(values_.data(), row, columns_ * sizeof(float));
    }
    std::fill(values_.data() + columns_, values_.data() + values_.size(), values_[0]);
  }

  bool store(std::byte* row) {
    Vector low = at(0);
    Vector high = low;
    auto finite = hn::IsFinite(low);
    for (size_t c = kLanes; c < columns_; c += kLanes) {
      low = hn::Min(low, at(c));
      high = hn::Max(high, at(c));
      finite = hn::And(finite, hn::IsFinite(at(c)));
    }
    if (!hn::AllTrue(kFloats, finite)) return false;
    const float minimum = hn::ReduceMin(kFloats, low);
    const float maximum = hn::ReduceMax(kFloats, high);
    if (has_scale_and_bias(type_)) return store_codes(minimum, maximum, row);
    if (type_ == DataType::kFp16) return store_halves(std::max(-minimum, maximum), row);
    std::memcpy(row, values_.data(), columns_ * sizeof(float));
    restored_ = values_;
    return true;
  }

  // Of the row last stored.
  QuantizationError error() const {
    Vector errors = hn::Zero(kFloats);
    Vector squares = hn::Zero(kFloats);
    for (size_t c = 0; c < columns_; c += kLanes) {
      const auto real = hn::FirstN(kFloats, std::min(kLanes, columns_ - c));
      const Vector value = hn::IfThenElseZero(real, at(c));
      const Vector miss =
          hn::IfThenElseZero(real, hn::Sub(value, hn::LoadU(kFloats, &restored_[c])));
      errors = hn::MulAdd(miss, miss, errors);
      squares = hn::MulAdd(value, value, squares);
    }
    return {hn::ReduceSum(kFloats, errors), hn::ReduceSum(kFloats, squares)};
  }

 private:
  HWY_INLINE Vector at(size_t column) const { return hn::LoadU(kFloats, &values_[column]); }

  template <typename Half>
  void widen(const Half* row) {
    const hn::Rebind<Half, Floats> halves;
    for (size_t c = 0; c < columns_; c += kLanes) {
      hn::StoreU(hn::PromoteTo(kFloats, hn::LoadN(halves, row + c, columns_ - c)), kFloats,
                 &values_[c]);
    }
  }

  bool store_halves(float largest_magnitude, std::byte* row) {
    if (largest_magnitude >= 65520) return false;  // It would round to infinity.
    const hn::Rebind<hwy::float16_t, Floats> halves;
    for (size_t c = 0; c < columns_; c += kLanes) {
      const auto half = hn::DemoteTo(halves, at(c));
      hn::StoreU(half, halves, &halves_[c]);
      hn::StoreU(hn::PromoteTo(kFloats, half), kFloats, &restored_[c]);
    }
    std::memcpy(row, halves_.data(), columns_ * sizeof(hwy::float16_t));
    return true;
  }

  bool store_codes(float minimum, float maximum, std::byte* row) {
    if (minimum == 0) minimum = *std::ranges::find(values_, 0.0F);  // The first zero's sign.
    const RowScale row_scale = choose_scale(type_, minimum, maximum);
    if (!std::isfinite(row_scale.scale) || !std::isfinite(row_scale.bias)) return false;
    const Vector scale = hn::Set(kFloats, row_scale.scale);
    const Vector inverse = hn::Set(kFloats, 1 / row_scale.scale);
    const Vector bias = hn::Set(kFloats, row_scale.bias);
    const Vector top = hn::Set(kFloats, static_cast<float>((1 << bits_per_value(type_)) - 1));
    const hn::Rebind<uint8_t, Floats> bytes;
    for (size_t c = 0; c < columns_; c += kLanes) {
      const auto code =
          hn::NearestInt(hn::Clamp(hn::Mul(hn::Sub(at(c), bias), inverse), hn::Zero(kFloats), top));
      hn::StoreU(hn::DemoteTo(bytes, code), bytes, &codes_[c]);
      hn::StoreU(hn::MulAdd(hn::ConvertTo(kFloats, code), scale, bias), kFloats, &restored_[c]);
    }
    write_scale(row_scale, row);
    pack_codes(type_, std::span(codes_).first(columns_), row + header_bytes(type_));
    return true;
  }

  DataType type_;
  size_t columns_;
  std::vector<float> values_;
  std::vector<float> restored_;  // What a lookup of the stored row gives.
  std::vector<uint8_t> codes_;
  std::vector<hwy::float16_t> halves_;
};

}  // namespace

int64_t quantize_all(DataType type, const TensorView& values, const MutableTensorView& out,
                     QuantizationError* error) {
  RowQuantizer quantizer(type, values.columns());
  for (int64_t row = 0; row < values.rows(); ++row) {
    quantizer.load(values.type, values.at(row));
    if (!quantizer.store(out.at(row))) return row;
    if (error != nullptr) *error += quantizer.error();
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
