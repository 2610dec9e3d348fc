#include "shardwright/quant/cpu/pool_rows.h"

#include <algorithm>
#include <cstring>

#include "shardwright/core/half.h"
#include "shardwright/quant/cpu/fp16_targets.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/cpu/pool_rows.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

// The sums only stay in registers if every loop over them is unrolled.
#define SHARDWRIGHT_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace shardwright::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Widest = hn::CappedTag<float, 16>;
using Quad = hn::FixedTag<float, 4>;
constexpr int kCacheLineBytes = 64;

// One vector of codes, as floats. This is all that the kernel needs to know of a type.
template <DataType kType, class D>
HWY_INLINE hn::Vec<D> load_codes(D d, const std::byte* at) {
  if constexpr (kType == DataType::kFp32) {
    return hn::LoadU(d, reinterpret_cast<const float*>(at));
  } else if constexpr (kType == DataType::kFp16) {
    const hn::Rebind<hwy::float16_t, D> halves;
    return hn::PromoteTo(d, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(at)));
  } else if constexpr (kType == DataType::kInt8) {
    const auto bytes = hn::LoadU(hn::Rebind<uint8_t, D>(), reinterpret_cast<const uint8_t*>(at));
    return hn::ConvertTo(d, hn::PromoteTo(hn::RebindToSigned<D>(), bytes));
  } else {
    // Each lane takes the 32-bit word that holds its code, and shifts the code down.
    constexpr uint32_t kBits = bits_per_value(kType);
    const hn::RebindToUnsigned<D> u32;
    uint32_t low = 0;
    std::memcpy(&low, at, sizeof(low));
    auto words = hn::Set(u32, low);
    if constexpr (hn::MaxLanes(D()) * kBits > 32) {
      uint32_t high = 0;
      std::memcpy(&high, at + sizeof(low), sizeof(high));
      words = hn::IfThenElse(hn::FirstN(u32, 32 / kBits), words, hn::Set(u32, high));
    }
    const auto shifts = hn::And(hn::Mul(hn::Iota(u32, 0), hn::Set(u32, kBits)), hn::Set(u32, 31));
    const auto codes = hn::And(hn::Shr(words, shifts), hn::Set(u32, (1U << kBits) - 1));
    return hn::ConvertTo(d, hn::BitCast(hn::RebindToSigned<D>(), codes));
  }
}

// Scale in lane 0 and bias in lane 1.
HWY_INLINE hn::Vec<Quad> load_header(const std::byte* row) {
  return load_codes<DataType::kFp16>(Quad(), row);
}

template <int kBytes, int kForWriting>
HWY_INLINE void prefetch(const std::byte* base, int64_t offset) {
  // As an integer, since `base` may be anything.
  const uintptr_t start = reinterpret_cast<uintptr_t>(base) + offset;
  SHARDWRIGHT_UNROLL
  for (int line = 0; line < kBytes + kCacheLineBytes - 4; line += kCacheLineBytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(start + std::min(line, kBytes - 1)),
                       kForWriting);
  }
}

// How many rows ahead to prefetch.
constexpr int prefetch_distance(int64_t row_bytes) {
  return row_bytes <= 68 ? kRowLookahead : kRowLookahead / 2;
}

template <typename Half>
HWY_NOINLINE void narrow(const float* values, size_t count, std::byte* out) {
  if constexpr (hwy::IsSame<Half, hwy::float16_t>() && SHARDWRIGHT_EMULATES_FP16) {
    std::transform(values, values + count, reinterpret_cast<uint16_t*>(out), float_to_fp16);
    return;
  }
  const Widest d;
  const hn::Rebind<Half, Widest> halves;
  for (size_t c = 0; c < count; c += hn::Lanes(d)) {
    hn::StoreN(hn::DemoteTo(halves, hn::LoadN(d, values + c, count - c)), halves,
               reinterpret_cast<Half*>(out) + c, count - c);
  }
}

template <class D, int kVectors>
HWY_INLINE void store_columns(const hn::Vec<D> (&sums)[kVectors], size_t columns, ScalarType type,
                              std::byte* out) {
  const D d;
  constexpr size_t kLanes = hn::MaxLanes(d);
  constexpr size_t kLast = (kVectors - 1) * kLanes;
  if (HWY_LIKELY(type == ScalarType::kFloat32)) {
    auto* floats = reinterpret_cast<float*>(out);
    SHARDWRIGHT_UNROLL
    for (int v = 0; v < kVectors - 1; ++v) hn::StoreU(sums[v], d, floats + v * kLanes);
    if (columns == kLast + kLanes) return hn::StoreU(sums[kVectors - 1], d, floats + kLast);
    return hn::StoreN(sums[kVectors - 1], d, floats + kLast, columns - kLast);
  }
  float floats[kVectors * kLanes];
  SHARDWRIGHT_UNROLL
  for (int v = 0; v < kVectors; ++v) hn::StoreU(sums[v], d, floats + v * kLanes);
  if (type == ScalarType::kFloat16) return narrow<hwy::float16_t>(floats, columns, out);
  narrow<hwy::bfloat16_t>(floats, columns, out);
}

// Pools kVectors vectors of columns, from `column`, for every bag of the run. The last vector may
// reach past the run's end. Returns the number of columns done.
template <DataType kType, bool kWeighted, class D, int kVectors>
HWY_NOINLINE int pool_block(const BagRun& run, int column) {
  const D d;
  const Quad quad;
  constexpr int kLanes = hn::MaxLanes(d);
  constexpr int kVectorBytes = code_bytes(kType, kLanes);
  constexpr int kHeaderBytes = header_bytes(kType);
  constexpr int kBlockBytes = kHeaderBytes + kVectors * kVectorBytes;

  // Copies, because the compiler must assume that a store to the output changes `run`.
  const std::byte* const* const rows = run.rows;
  const float* const weights = run.weights;
  const ScalarType output_type = run.output_type;
  PartialBag* const partial = run.partial;
  const int columns = std::min(kVectors * kLanes, run.column_end - column);
  const int64_t skipped_bytes = code_bytes(kType, column);
  const int64_t output_offset = column * element_bytes(output_type);
  const int saved = column - run.column_begin;

  int64_t i = run.first_row;
  for (const BagSlot *bag = run.bags, *last = bag + run.bag_count; bag != last; ++bag) {
    prefetch<sizeof(float) * kVectors * kLanes, 1>(bag[kBagLookahead].out, output_offset);
    hn::Vec<D> sums[kVectors];
    hn::Vec<Quad> headers = hn::Zero(quad);  // Lane 1 sums the biases.
    SHARDWRIGHT_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] = hn::Zero(d);
    if (HWY_UNLIKELY(partial != nullptr)) {
      headers = hn::Set(quad, partial->biases[saved]);
      SHARDWRIGHT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[v] = hn::LoadU(d, &partial->sums[saved + v * kLanes]);
    }

    for (const int64_t end = bag->end; i < end; ++i) {
      prefetch<kBlockBytes, 0>(rows[i + prefetch_distance(kBlockBytes)], skipped_bytes);
      hn::Vec<D> scale = hn::Set(d, kWeighted ? weights[i] : 1.0F);
      if constexpr (has_scale_and_bias(kType)) {
        hn::Vec<Quad> header = load_header(rows[i]);
        if constexpr (kWeighted) header = hn::Mul(header, hn::Set(quad, weights[i]));
        headers = hn::Add(headers, header);
        scale = hn::BroadcastLane<0>(hn::ResizeBitCast(d, header));
      }
      const std::byte* codes = rows[i] + kHeaderBytes + skipped_bytes;
      SHARDWRIGHT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[v] =
            hn::MulAdd(load_codes<kType>(d, codes + ptrdiff_t{v} * kVectorBytes), scale, sums[v]);
      }
    }

    const float biases = hn::ExtractLane(headers, 1);
    if (HWY_UNLIKELY(partial != nullptr)) {
      partial->biases[saved] = biases;
      SHARDWRIGHT_UNROLL
      for (int v = 0; v < kVectors; ++v) hn::StoreU(sums[v], d, &partial->sums[saved + v * kLanes]);
    }
    if (HWY_UNLIKELY(bag->out == nullptr)) continue;
    SHARDWRIGHT_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] = hn::Add(sums[v], hn::Set(d, biases));
    if (bag->divisor > 1) {
      SHARDWRIGHT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[v] = hn::Div(sums[v], hn::Set(d, bag->divisor));
    }
    store_columns<D>(sums, columns, output_type, bag->out + output_offset);
  }
  return columns;
}

// The widest block whose vectors are all needed. Narrow rows take narrow vectors, which do not
// touch the next cache line.
template <DataType kType, bool kWeighted>
int pool_next_block(const BagRun& run, int column) {
  constexpr int kLanes = hn::MaxLanes(Widest());
  const int left = run.column_end - column;
  if (left > 7 * kLanes) return pool_block<kType, kWeighted, Widest, 8>(run, column);
  if (left > 3 * kLanes) return pool_block<kType, kWeighted, Widest, 4>(run, column);
  if (left > 2 * kLanes) return pool_block<kType, kWeighted, Widest, 3>(run, column);
  if (left > kLanes) return pool_block<kType, kWeighted, Widest, 2>(run, column);
  if (left > 8) return pool_block<kType, kWeighted, Widest, 1>(run, column);
  if (left > 4) return pool_block<kType, kWeighted, hn::CappedTag<float, 8>, 1>(run, column);
  return pool_block<kType, kWeighted, Quad, 1>(run, column);
}

// Finds the run's type among kDataTypes.
template <size_t kIndex = 0>
void pool_run(const BagRun& run) {
  constexpr DataType kType = kDataTypes[kIndex];
  if constexpr (kIndex + 1 < kDataTypes.size()) {
    if (run.type != kType) return pool_run<kIndex + 1>(run);
  }
  for (int column = run.column_begin; column < run.column_end;) {
    column += run.weights != nullptr ? pool_next_block<kType, true>(run, column)
                                     : pool_next_block<kType, false>(run, column);
  }
}

// Nothing came before the first rows to prefetch them.
void prefetch_first_rows(std::span<const BagRun> runs) {
  for (const BagRun& run : runs) {
    const int64_t bytes = std::min<int64_t>(row_bytes(run.type, run.column_end), 260);
    const int end = std::min(run.bags[run.bag_count - 1].end, prefetch_distance(bytes));
    if (run.first_row >= kRowLookahead) return;
    for (int i = run.first_row; i < end; ++i) {
      for (int64_t line = 0; line < bytes - 4; line += kCacheLineBytes)
        __builtin_prefetch(run.rows[i] + line);
      __builtin_prefetch(run.rows[i] + bytes - 1);
    }
  }
}

}  // namespace

void pool_all(std::span<const BagRun> runs) {
  prefetch_first_rows(runs);
  for (const BagRun& run : runs) pool_run(run);
}

}  // namespace shardwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwright {

HWY_EXPORT(pool_all);

void pool_rows(std::span<const BagRun> runs) { HWY_DYNAMIC_DISPATCH(pool_all)(runs); }

}  // namespace shardwright
#endif
