#include "shardwright/quant/cpu/row_addresses.h"

#include <algorithm>
#include <span>

#include "shardwright/core/limits.h"
#include "shardwright/quant/cpu/pool_rows.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/cpu/row_addresses.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shardwright::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Words = hn::ScalableTag<int64_t>;

// The address that the segment's row 0 would have. It may wrap.
int64_t origin_of(const RowSegment& segment, int64_t stride_bytes) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(segment.rows) -
                              static_cast<uintptr_t>(segment.first_row * stride_bytes));
}

template <typename Id>
HWY_INLINE hn::Vec<Words> load_ids(const Id* ids) {
  if constexpr (sizeof(Id) == sizeof(int64_t)) {
    return hn::LoadU(Words(), ids);
  } else {
    return hn::PromoteTo(Words(), hn::LoadU(hn::Rebind<Id, Words>(), ids));
  }
}

template <typename Id>
bool find_vectors(const ResidentColumns& table, std::span<const Id> ids, const std::byte** rows) {
  const Words d;
  const hn::RepartitionToNarrow<hn::RebindToUnsigned<Words>> halves;
  const int64_t stride_bytes = table.row_stride_bytes;
  const auto stride = hn::BitCast(halves, hn::Set(d, stride_bytes));
  const auto last_id = hn::Set(d, table.rows - 1);
  const auto first_origin = hn::Set(d, origin_of(table.segments.front(), stride_bytes));
  const auto later_segments = std::span(table.segments).subspan(1);
  auto signs = hn::Zero(d);  // Negative once an id is outside the table.
  for (size_t next = 0; next < ids.size(); next += hn::Lanes(d)) {
    const size_t i =
        std::min(next, ids.size() - hn::Lanes(d));  // The last two vectors may overlap.
    const auto id = load_ids(&ids[i]);
    signs = hn::Or3(signs, id, hn::Sub(last_id, id));
    auto origin = first_origin;
    for (const RowSegment& segment : later_segments) {
      origin = hn::IfThenElse(hn::Lt(id, hn::Set(d, segment.first_row)), origin,
                              hn::Set(d, origin_of(segment, stride_bytes)));
    }
    const auto offset = hn::BitCast(d, hn::MulEven(hn::BitCast(halves, id), stride));
    const auto addresses = hn::Add(origin, offset);
    const hn::Repartition<uint8_t, Words> bytes;
    hn::StoreU(hn::BitCast(bytes, addresses), bytes, reinterpret_cast<uint8_t*>(rows + i));
  }
  return hn::AllFalse(d, hn::IsNegative(signs));
}

}  // namespace

// Returns false, with `rows` unspecified, if any id is outside the table. See suits_vectors().
bool find_all_rows(const ResidentColumns& table, const TensorView& ids, const std::byte** rows) {
  return ids.type == ScalarType::kInt64
             ? find_vectors(table, std::span(ids.as<int64_t>(), ids.rows()), rows)
             : find_vectors(table, std::span(ids.as<int32_t>(), ids.rows()), rows);
}

}  // namespace shardwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwright {
namespace {

constexpr int64_t kWidestRowBytes = row_bytes(DataType::kFp32, kMaxEmbeddingDim);

// What a pruned or bad id reads. It is never written; not being const keeps it out of the binary.
alignas(64) std::byte zeros[kWidestRowBytes + kRowOverreadBytes];

// Writes the address of each id's row, which `locate` finds, unless its segment has no memory.
// Returns the number of bad ids.
template <typename Id, typename Locate>
int64_t resolve_with(const TensorView& ids, int64_t id_count, const std::byte** rows,
                     float* weights, const Locate& locate) {
  const Id* next = ids.as<Id>();
  const int64_t step = ids.strides[0];
  const int64_t count = ids.rows();
  int64_t bad_ids = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = next[i * step];
    const bool valid = static_cast<uint64_t>(id) < static_cast<uint64_t>(id_count);
    if (!valid || !locate(id, rows[i])) [[unlikely]] {
      bad_ids += !valid && id != kPrunedId ? 1 : 0;
      rows[i] = zeros;
      weights[i] = 0;  // Or an infinite weight would turn "nothing" into NaN.
    }
  }
  return bad_ids;
}

template <typename Id>
int64_t resolve(const ResidentColumns& table, const TensorView& ids, const std::byte** rows,
                float* weights) {
  const std::span<const RowSegment> segments = table.segments;
  const int64_t stride = table.row_stride_bytes;
  const auto in_one_shard = [base = segments[0].rows, stride](int64_t row, const std::byte*& at) {
    at = base + row * stride;
    return true;
  };
  const auto in_any_shard = [segments, stride](int64_t row, const std::byte*& at) {
    const RowSegment& segment = find_segment(segments, row);
    if (segment.rows == nullptr) return false;
    at = segment.rows + (row - segment.first_row) * stride;
    return true;
  };
  if (segments.size() > 1) return resolve_with<Id>(ids, table.rows, rows, weights, in_any_shard);
  return resolve_with<Id>(ids, table.rows, rows, weights, in_one_shard);
}

// The usual case: a few shards, all at hand, and ids that fill a vector and fit 32 bits.
bool suits_vectors(const ResidentColumns& table, const TensorView& ids) {
  return ids.rows() >= 16 && ids.is_contiguous() && table.rows <= UINT32_MAX &&
         table.segments.size() <= 4 &&
         std::ranges::all_of(table.segments, [](const RowSegment& part) { return part.rows; });
}

}  // namespace

HWY_EXPORT(find_all_rows);

const std::byte* zero_row() { return zeros; }

int64_t find_rows(const ResidentColumns& table, const TensorView& ids, const std::byte** rows,
                  float* weights) {
  if (suits_vectors(table, ids) && HWY_DYNAMIC_DISPATCH(find_all_rows)(table, ids, rows)) return 0;
  return ids.type == ScalarType::kInt64 ? resolve<int64_t>(table, ids, rows, weights)
                                        : resolve<int32_t>(table, ids, rows, weights);
}

}  // namespace shardwright
#endif
