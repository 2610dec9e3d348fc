#include "shardwright/quant/cpu/pool_rows.h"

#include <algorithm>
#include <cstring>

#include "shardwright/core/half.h"
#include "shardwright/quant/cpu/fp16_targets.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/cpu/pool_rows.cc"
#include <hwy/foreach_target.h>
#include <hwy/cache_control.h>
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

constexpr int kMostRowsOfRun = 2048;  // For the fastest way. The pipeline's windows have no more.

template <class D>
HWY_INLINE auto load_bytes(D /*d*/, const std::byte* at) {
  const auto bytes = hn::LoadU(hn::Rebind<uint8_t, D>(), reinterpret_cast<const uint8_t*>(at));
  return hn::PromoteTo(hn::RebindToSigned<D>(), bytes);
}

// kSubnormal bags have no weights, and skip the conversion of each code to a float. Its bits are
// read as one, which is the code times 2^-149. The scale is multiplied by 2^100, and the sum by
// 2^49. Scales are fp16, so no value overflows or loses a digit, and the result has the same bits.
enum class Bags { kPlain, kSubnormal, kWeighted, kSingleRows };

// Most CPUs multiply a subnormal number very slowly, and a thread may be set to read it as 0.
#if HWY_TARGET == HWY_AVX2
constexpr bool kHasSubnormalKernel = true;
bool multiplies_subnormals_well() {
  constexpr unsigned kReadAsZero = 0x40;
  constexpr unsigned kNoTrap = 0x100;
  return __builtin_cpu_is("amdfam19h") && (_mm_getcsr() & (kReadAsZero | kNoTrap)) == kNoTrap;
}
#else
constexpr bool kHasSubnormalKernel = false;
bool multiplies_subnormals_well() { return false; }
#endif

template <Bags kBags, class D, class Codes>
HWY_INLINE hn::Vec<D> as_floats(D d, Codes codes) {
  if constexpr (kBags == Bags::kSubnormal) {
    return hn::BitCast(d, codes);
  } else {
    return hn::ConvertTo(d, codes);
  }
}

// One vector of codes, as floats. This is all that the kernel needs to know of a type.
template <DataType kType, Bags kBags = Bags::kPlain, class D>
HWY_INLINE hn::Vec<D> load_codes(D d, const std::byte* at) {
  if constexpr (kType == DataType::kFp32) {
    return hn::LoadU(d, reinterpret_cast<const float*>(at));
  } else if constexpr (kType == DataType::kFp16) {
    const hn::Rebind<hwy::float16_t, D> halves;
    return hn::PromoteTo(d, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(at)));
  } else if constexpr (kType == DataType::kInt8) {
    return as_floats<kBags>(d, load_bytes(d, at));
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
    return as_floats<kBags>(d, hn::BitCast(hn::RebindToSigned<D>(), codes));
  }
}

// INT4 decodes faster a byte to a lane, so that of each two vectors one sums the even columns and
// the other the odd ones.
constexpr bool sums_in_pairs(DataType type, int vectors) {
  return type == DataType::kInt4 && vectors % 2 == 0;
}

template <DataType kType, Bags kBags, class D, int kVectors>
HWY_INLINE void add_codes(const std::byte* codes, hn::Vec<D> scale, hn::Vec<D> (&sums)[kVectors]) {
  const D d;
  constexpr ptrdiff_t kVectorBytes = code_bytes(kType, hn::MaxLanes(d));
  if constexpr (sums_in_pairs(kType, kVectors)) {
    SHARDWRIGHT_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      const auto bytes = load_bytes(d, codes + v * kVectorBytes);
      const auto low = hn::And(bytes, hn::Set(hn::RebindToSigned<D>(), 15));
      sums[v] = hn::MulAdd(as_floats<kBags>(d, low), scale, sums[v]);
      sums[v + 1] = hn::MulAdd(as_floats<kBags>(d, hn::ShiftRight<4>(bytes)), scale, sums[v + 1]);
    }
  } else if constexpr (kType == DataType::kInt8 && kBags == Bags::kSubnormal && kVectors % 2 == 0) {
    // Here the widening would be the slowest step. A shuffle within each half of a vector is
    // faster.
    const hn::RebindToUnsigned<D> u32;
    const hn::Repartition<uint8_t, D> u8;
    SHARDWRIGHT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto bytes =
          hn::LoadDup128(u8, reinterpret_cast<const uint8_t*>(codes + kVectorBytes * (v - v % 2)));
      const auto places = hn::BitCast(u8, hn::Iota(u32, 0x80808000 + v % 2 * kVectorBytes));
      sums[v] = hn::MulAdd(hn::BitCast(d, hn::TableLookupBytesOr0(bytes, places)), scale, sums[v]);
    }
  } else {
    SHARDWRIGHT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[v] = hn::MulAdd(load_codes<kType, kBags>(d, codes + v * kVectorBytes), scale, sums[v]);
    }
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
  for (int64_t line = 0; line < kBytes + kCacheLineBytes - 4; line += kCacheLineBytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(start + std::min<int64_t>(line, kBytes - 1)),
                       kForWriting);
  }
}

// A CPU drops prefetches while many misses are under way, so a row is asked for again this shortly
// before its turn. That saves 5% to 8% on the grid of docs/performance.md; 28 rows saved less.
constexpr int kSecondLookahead = 16;

// Both prefetches for row `i`. A narrow row is pooled too quickly to pay for the second.
template <int kBytes>
HWY_INLINE void prefetch_rows(const std::byte* const* rows, int64_t i, int64_t offset) {
  prefetch<kBytes, 0>(rows[i + kRowLookahead], offset);
  if constexpr (kBytes >= 32) prefetch<kBytes, 0>(rows[i + kSecondLookahead], offset);
}

// The lines of the kBytes that follow the word at `offset`, other than that word's own.
template <int kBytes>
HWY_INLINE void prefetch_after(const std::byte* base, int64_t offset) {
  SHARDWRIGHT_UNROLL
  for (int64_t end = kBytes; end > 0; end -= kCacheLineBytes) prefetch<4, 0>(base, offset + end);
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

// Where a block of columns goes in a row of the output, and how.
struct Destination {
  ScalarType type;
  size_t columns;
  int64_t offset_bytes;
  Streaming streaming = Streaming::kNone;

  bool operator==(const Destination&) const = default;
};

// A block that does not start on a line leaves one line in the cache, so it must have several.
constexpr int kLeastUnalignedColumns = 64;

template <int kColumns>
HWY_INLINE Destination destination_of(const BagRun& run, int column) {
  constexpr int kLineColumns = kCacheLineBytes / sizeof(float);
  const int columns = std::min(kColumns, run.column_end - column);
  const bool streams = columns == kColumns && kColumns % kLineColumns == 0 &&
                       column % kLineColumns == 0 &&
                       (run.streaming != Streaming::kQuads || kColumns >= kLeastUnalignedColumns);
  return {run.output_type, static_cast<size_t>(columns), column * element_bytes(run.output_type),
          streams ? run.streaming : Streaming::kNone};
}

// The lines that store_columns() will write through the cache, `ahead_bytes` after `row`.
template <int kColumns>
HWY_INLINE void prefetch_output(Destination to, const std::byte* row, int64_t ahead_bytes = 0) {
  constexpr int kBytes = sizeof(float) * kColumns;
  const int64_t offset = to.offset_bytes + ahead_bytes;
  if (to.streaming == Streaming::kNone) return prefetch<kBytes, 1>(row, offset);
  if (kColumns < kLeastUnalignedColumns || to.streaming == Streaming::kCacheLines) return;
  prefetch<4, 1>(row, offset);
  prefetch<4, 1>(row, offset + kBytes);
}

// The rest of the first line, and what follows the last whole one, make up 16 values, which go
// through the cache. Nothing branches on the address, which differs from row to row.
template <int kColumns>
HWY_NOINLINE void stream_unaligned(const float* values, float* out) {
  constexpr int kLineColumns = kCacheLineBytes / sizeof(float);
  constexpr int kStreamed = kColumns - kLineColumns;
  const size_t first = kLineColumns - reinterpret_cast<uintptr_t>(out) % kCacheLineBytes / 4;
  SHARDWRIGHT_UNROLL
  for (size_t c = 0; c < kLineColumns; c += 4) {
    const size_t at = c + (kStreamed & -static_cast<size_t>(c >= first));
    hn::Store(hn::LoadU(Quad(), values + at), Quad(), out + at);
  }
  SHARDWRIGHT_UNROLL
  for (size_t c = 0; c < kStreamed; c += 4)
    hn::Stream(hn::LoadU(Quad(), values + first + c), Quad(), out + first + c);
}

template <class D, int kVectors>
HWY_INLINE void store_columns(const hn::Vec<D> (&sums)[kVectors], Destination to, std::byte* row) {
  const D d;
  constexpr size_t kLanes = hn::MaxLanes(d);
  constexpr size_t kLast = (kVectors - 1) * kLanes;
  std::byte* const out = row + to.offset_bytes;
  constexpr bool kIsWide = kVectors * kLanes >= kLeastUnalignedColumns;
  const bool is_unaligned = kIsWide && to.streaming == Streaming::kQuads;
  if (HWY_LIKELY(to.type == ScalarType::kFloat32 && !is_unaligned)) {
    auto* floats = reinterpret_cast<float*>(out);
    if (to.streaming == Streaming::kCacheLines) {
      SHARDWRIGHT_UNROLL
      for (int v = 0; v < kVectors; ++v) hn::Stream(sums[v], d, floats + v * kLanes);
      return;
    }
    SHARDWRIGHT_UNROLL
    for (int v = 0; v < kVectors - 1; ++v) hn::StoreU(sums[v], d, floats + v * kLanes);
    if (HWY_LIKELY(to.columns == kLast + kLanes)) {
      return hn::StoreU(sums[kVectors - 1], d, floats + kLast);
    }
    return hn::StoreN(sums[kVectors - 1], d, floats + kLast, to.columns - kLast);
  }
  float floats[kVectors * kLanes];
  SHARDWRIGHT_UNROLL
  for (int v = 0; v < kVectors; ++v) hn::StoreU(sums[v], d, floats + v * kLanes);
  if constexpr (kIsWide) {
    if (is_unaligned)
      return stream_unaligned<kVectors * kLanes>(floats, reinterpret_cast<float*>(out));
  }
  if (to.type == ScalarType::kFloat16) return narrow<hwy::float16_t>(floats, to.columns, out);
  narrow<hwy::bfloat16_t>(floats, to.columns, out);
}

// The sums of kVectors vectors of columns, for one bag. They are meant to live in registers.
template <DataType kType, Bags kBags, class D, int kVectors>
class BagSums {
 public:
  static constexpr int kLanes = hn::MaxLanes(D());
  static constexpr int kColumns = kVectors * kLanes;
  // What it reads of a row, if the block is the row's first.
  static constexpr int kBytes = row_bytes(kType, kColumns);

  HWY_INLINE BagSums() : headers_(hn::Zero(Quad())) { clear_sums(); }

  // For the bag's next block, which has the same biases.
  HWY_INLINE void clear_sums() {
    SHARDWRIGHT_UNROLL
    for (int v = 0; v < kVectors; ++v) sums_[v] = hn::Zero(D());
  }

  // Once for each row. Returns what its codes are multiplied by.
  HWY_INLINE hn::Vec<D> add_header(const std::byte* row, float weight) {
    if constexpr (has_scale_and_bias(kType)) {
      hn::Vec<Quad> header = load_header(row);
      if constexpr (kBags == Bags::kWeighted) header = hn::Mul(header, hn::Set(Quad(), weight));
      headers_ = hn::Add(headers_, header);
      if constexpr (kBags == Bags::kSubnormal) header = hn::Mul(header, hn::Set(Quad(), 0x1p100F));
      return hn::BroadcastLane<0>(hn::ResizeBitCast(D(), header));
    } else {
      return hn::Set(D(), weight);
    }
  }

  // `skipped_bytes` of the row's codes come before the block.
  HWY_INLINE void add(const std::byte* row, int64_t skipped_bytes, hn::Vec<D> scale) {
    add_codes<kType, kBags, D>(row + skipped_bytes + header_bytes(kType), scale, sums_);
  }

  HWY_INLINE void resume(const PartialBag& partial, int column) {
    headers_ = hn::Set(Quad(), partial.biases[column]);
    SHARDWRIGHT_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums_[v] = hn::LoadU(D(), &partial.sums[column + v * kLanes]);
  }

  HWY_INLINE void suspend(PartialBag& partial, int column) const {
    partial.biases[column] = hn::ExtractLane(headers_, 1);
    SHARDWRIGHT_UNROLL
    for (int v = 0; v < kVectors; ++v)
      hn::StoreU(sums_[v], D(), &partial.sums[column + v * kLanes]);
  }

  HWY_INLINE void finish(float divisor, Destination to, std::byte* row) {
    const D d;
    if constexpr (sums_in_pairs(kType, kVectors)) {
      SHARDWRIGHT_UNROLL
      for (int v = 0; v < kVectors; v += 2) {
        const hn::Vec<D> even = sums_[v];
        sums_[v] = hn::InterleaveWholeLower(d, even, sums_[v + 1]);
        sums_[v + 1] = hn::InterleaveWholeUpper(d, even, sums_[v + 1]);
      }
    }
    const hn::Vec<D> biases = hn::Set(d, hn::ExtractLane(headers_, 1));
    SHARDWRIGHT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums_[v] = kBags == Bags::kSubnormal ? hn::MulAdd(sums_[v], hn::Set(d, 0x1p49F), biases)
                                           : hn::Add(sums_[v], biases);
    }
    if (divisor > 1) {
      SHARDWRIGHT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums_[v] = hn::Div(sums_[v], hn::Set(d, divisor));
    }
    store_columns<D>(sums_, to, row);
  }

 private:
  hn::Vec<D> sums_[kVectors];
  hn::Vec<Quad> headers_;  // Lane 1 sums the biases.
};

// A run's Prefetches. Of its several blocks, only the first takes their steps.
class Upcoming {
 public:
  HWY_INLINE Upcoming(const BagRun& run, int column) : table_(run.next_table), ids_(run.next_ids) {
    if (column != run.column_begin) table_.step_bytes = ids_.step_bytes = 0;
    // An address without a page would cost a walk of the page table each time.
    if (table_.step_bytes == 0) table_.address = reinterpret_cast<uintptr_t>(run.rows);
  }

  HWY_INLINE void after_row() {
    prefetch_line(table_.address);
    table_.address += table_.step_bytes;
  }

  HWY_INLINE void after_bag() {
    for (int64_t at = 0; at < ids_.step_bytes; at += kCacheLineBytes)
      prefetch_line(ids_.address + at);
    ids_.address += ids_.step_bytes;
  }

 private:
  static HWY_INLINE void prefetch_line(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(*-no-int-to-ptr)
  }

  Prefetch table_;
  Prefetch ids_;
};

// Pools kVectors vectors of columns, from `column`, for every bag of the run. The last vector may
// reach past the run's end. Returns the number of columns done.
template <DataType kType, Bags kBags, class D, int kVectors>
HWY_NOINLINE int pool_block(const BagRun& shared_run, int column) {
  using Sums = BagSums<kType, kBags, D, kVectors>;
  constexpr bool kWeighted = kBags == Bags::kWeighted;
  // A copy, because the compiler must assume that a store to the output changes the original.
  const BagRun run = shared_run;
  const int64_t skipped_bytes = code_bytes(kType, column);
  const Destination to = destination_of<Sums::kColumns>(run, column);
  const auto columns = static_cast<int>(to.columns);
  const auto add_row = [&](Sums& sums, int64_t i) HWY_ATTR {
    prefetch_rows<Sums::kBytes>(run.rows, i, skipped_bytes);
    const std::byte* const row = run.rows[i];
    sums.add(row, skipped_bytes, sums.add_header(row, kWeighted ? run.weights[i] : 1.0F));
  };

  if constexpr (kBags == Bags::kSingleRows) {
    const auto pool_each = [&](Destination each) HWY_ATTR __attribute__((always_inline)) {
      for (int64_t bag = 0; bag < run.bag_count; ++bag) {
        std::byte* const out = run.out + bag * run.out_stride_bytes;
        if (each.streaming == Streaming::kQuads)
          prefetch_output<Sums::kColumns>(each, out, kBagLookahead * run.out_stride_bytes);
        Sums sums;
        add_row(sums, run.first_row + bag);
        sums.finish(1, each, out);
      }
    };
    // With these as constants, the usual loop has no branches.
    const Destination usual = {ScalarType::kFloat32, Sums::kColumns, to.offset_bytes};
    to == usual ? pool_each(usual) : pool_each(to);
    return columns;
  }
  Upcoming upcoming(run, column);
  int64_t i = run.first_row;
  for (const BagSlot& bag : std::span(run.bags, run.bag_count)) {
    prefetch_output<Sums::kColumns>(to, (&bag)[kBagLookahead].out);
    Sums sums;
    if (HWY_UNLIKELY(run.partial != nullptr)) sums.resume(*run.partial, column - run.column_begin);
    for (const int64_t end = bag.end; i < end; ++i) {
      add_row(sums, i);
      upcoming.after_row();
    }
    upcoming.after_bag();
    if (HWY_UNLIKELY(run.partial != nullptr)) sums.suspend(*run.partial, column - run.column_begin);
    if (HWY_LIKELY(bag.out != nullptr)) sums.finish(bag.divisor, to, bag.out);
  }
  return columns;
}

// For rows of several whole blocks. It finishes each bag before the next, while its rows are in the
// nearest cache, and reads their headers once. Returns the number of columns done.
template <DataType kType, Bags kBags>
HWY_NOINLINE int pool_blocks_by_bag(const BagRun& shared_run) {
  using Sums = BagSums<kType, kBags, Widest, 8>;
  constexpr int64_t kBlockBytes = code_bytes(kType, Sums::kColumns);
  const BagRun run = shared_run;
  const int blocks = run.column_end / Sums::kColumns;
  const int64_t output_bytes = Sums::kColumns * element_bytes(run.output_type);
  const Destination first_block = destination_of<Sums::kColumns>(run, 0);
  float scales[kMostRowsOfRun];
  Upcoming upcoming(run, 0);
  int64_t first = run.first_row;
  for (int64_t b = 0; b < run.bag_count; ++b) {
    const BagSlot bag = kBags == Bags::kSingleRows ? BagSlot{run.out + b * run.out_stride_bytes,
                                                             static_cast<int32_t>(first + 1), 1}
                                                   : run.bags[b];
    Sums sums;
    for (int64_t i = first; i < bag.end; ++i) {
      prefetch_rows<Sums::kBytes>(run.rows, i, 0);
      const auto scale =
          sums.add_header(run.rows[i], kBags == Bags::kWeighted ? run.weights[i] : 1.0F);
      scales[i - first] = hn::GetLane(scale);
      sums.add(run.rows[i], 0, scale);
      if (kBags != Bags::kSingleRows) upcoming.after_row();
    }
    if (kBags != Bags::kSingleRows) upcoming.after_bag();
    for (int block = 0;;) {
      Destination to = first_block;
      to.offset_bytes = block * output_bytes;
      if (kBags != Bags::kSingleRows) {
        prefetch_output<Sums::kColumns>(to, run.bags[b + kBagLookahead].out);
      } else if (to.streaming == Streaming::kQuads) {
        prefetch_output<Sums::kColumns>(to, bag.out, kBagLookahead * run.out_stride_bytes);
      }
      if (kBags == Bags::kSingleRows || HWY_LIKELY(bag.out != nullptr))
        sums.finish(bag.divisor, to, bag.out);
      if (++block == blocks) break;
      sums.clear_sums();
      for (int64_t i = first; i < bag.end; ++i) {
        // From the last word of the block before, whose line has been asked for.
        const int64_t offset = header_bytes(kType) + block * kBlockBytes - 4;
        prefetch_after<kBlockBytes>(run.rows[i + kRowLookahead], offset);
        prefetch_after<kBlockBytes>(run.rows[i + kSecondLookahead], offset);
        sums.add(run.rows[i], block * kBlockBytes, hn::Set(Widest(), scales[i - first]));
      }
    }
    first = bag.end;
  }
  return blocks * Sums::kColumns;
}

// The widest block whose vectors are all needed. Narrow rows take narrow vectors, which do not
// touch the next cache line.
template <DataType kType, Bags kBags>
int pool_next_block(const BagRun& run, int column) {
  constexpr int kLanes = hn::MaxLanes(Widest());
  const int left = run.column_end - column;
  if (column == 0 && left >= 16 * kLanes && run.partial == nullptr &&
      run.end_row - run.first_row <= kMostRowsOfRun)
    return pool_blocks_by_bag<kType, kBags>(run);
  if (left > 7 * kLanes) return pool_block<kType, kBags, Widest, 8>(run, column);
  if (left > 3 * kLanes) return pool_block<kType, kBags, Widest, 4>(run, column);
  if (left > 2 * kLanes) return pool_block<kType, kBags, Widest, 3>(run, column);
  if (left > kLanes) return pool_block<kType, kBags, Widest, 2>(run, column);
  if (left > 8) return pool_block<kType, kBags, Widest, 1>(run, column);
  if (left > 4) return pool_block<kType, kBags, hn::CappedTag<float, 8>, 1>(run, column);
  return pool_block<kType, kBags, Quad, 1>(run, column);
}

// Finds the run's type among kDataTypes.
template <size_t kIndex = 0>
void pool_run(const BagRun& run, bool may_use_subnormals) {
  constexpr DataType kType = kDataTypes[kIndex];
  if constexpr (kIndex + 1 < kDataTypes.size()) {
    if (run.type != kType) return pool_run<kIndex + 1>(run, may_use_subnormals);
  }
  for (int column = run.column_begin; column < run.column_end;) {
    if constexpr (kHasSubnormalKernel && has_scale_and_bias(kType)) {
      if (may_use_subnormals && run.bags != nullptr && run.weights == nullptr &&
          run.partial == nullptr) {
        column += pool_next_block<kType, Bags::kSubnormal>(run, column);
        continue;
      }
    }
    column += run.bags == nullptr      ? pool_next_block<kType, Bags::kSingleRows>(run, column)
              : run.weights == nullptr ? pool_next_block<kType, Bags::kPlain>(run, column)
                                       : pool_next_block<kType, Bags::kWeighted>(run, column);
  }
}

// Takes the line from any other core that holds it. GCC emits that only for CPUs that are named.
HWY_INLINE void prefetch_to_write(const std::byte* base, int64_t offset) {
#if HWY_ARCH_X86
  asm volatile("prefetchw (%0,%1)" : : "r"(base), "r"(offset));
#else
  prefetch<4, 1>(base, offset);
#endif
}

// The output was last read by another process. Asking for it ahead saves up to a tenth of a call.
void copy_stored_rows(const BagRun& shared_run) {
  constexpr int64_t kOutputLookaheadBytes = 1024;
  const BagRun run = shared_run;
  const int64_t bytes = row_bytes(run.type, run.column_end);
  std::byte* out = run.out;
  for (int64_t i = run.first_row; i < run.end_row; ++i, out += run.out_stride_bytes) {
    for (int64_t line = 0; line < bytes + kCacheLineBytes - 4; line += kCacheLineBytes) {
      const int64_t offset = std::min(line, bytes - 1);
      prefetch<4, 0>(run.rows[i + kRowLookahead], offset);
      prefetch<4, 0>(run.rows[i + kSecondLookahead], offset);
      prefetch_to_write(out, kOutputLookaheadBytes + offset);
    }
    std::memcpy(out, run.rows[i], bytes);
    if (run.out_stride_bytes > bytes) std::memset(out + bytes, 0, run.out_stride_bytes - bytes);
  }
}

// Nothing came before the first rows to prefetch them.
void prefetch_first_rows(std::span<const BagRun> runs) {
  for (const BagRun& run : runs) {
    const int64_t bytes = std::min<int64_t>(row_bytes(run.type, run.column_end), 260);
    const int end = std::min(run.end_row, kRowLookahead);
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
  const bool may_use_subnormals = multiplies_subnormals_well();
  bool has_streamed = false;
  for (const BagRun& run : runs) {
    has_streamed |= run.streaming != Streaming::kNone;
    if (run.output_type == ScalarType::kUInt8) {
      copy_stored_rows(run);
    } else {
      pool_run(run, may_use_subnormals);
    }
  }
  // Other threads must see streamed stores as they see any other.
  if (has_streamed) hwy::FlushStream();
}

}  // namespace shardwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwright {

HWY_EXPORT(pool_all);

void pool_rows(std::span<const BagRun> runs) { HWY_DYNAMIC_DISPATCH(pool_all)(runs); }

}  // namespace shardwright
#endif
