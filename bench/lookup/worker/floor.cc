#include <algorithm>
#include <cstring>
#include <span>

#include "bench/lookup/worker/bare_kernel.h"
#include "shardwright/core/device.h"
#include "shardwright/core/error.h"

namespace shardwright::bench {
namespace {

// A row touches at most kLines lines.
template <int kLines>
std::byte touch(const BareTable table, std::span<const int32_t> ids, size_t distance) {
  const auto for_each_line = [&](int64_t id, const auto& visit) {
    const std::byte* row = table.data + id * table.stride_bytes;
#pragma GCC unroll 8
    for (int64_t line = 0; line < kLines - 1; ++line) visit(row + line * kCacheLineBytes);
    visit(row + table.stride_bytes - 1);
  };
  std::byte mix{};
  const auto prefetch = [](const std::byte* at) { __builtin_prefetch(at); };
  const auto read = [&](const std::byte* at) { mix ^= *at; };
  distance = std::min(distance, ids.size());
  for (const int32_t id : ids.first(distance)) for_each_line(id, prefetch);
  size_t i = 0;
  for (; distance > 0 && i + distance < ids.size(); ++i) {
    for_each_line(ids[i + distance], prefetch);
    for_each_line(ids[i], read);
  }
  for (const int32_t id : ids.subspan(i)) for_each_line(id, read);
  return mix;
}

std::byte touch(const BareTable& table, std::span<const int32_t> ids, size_t distance) {
  const int64_t lines = ceil_div(table.stride_bytes - 4, kCacheLineBytes) + 1;
  if (lines > 3) refuse("the floor takes rows of up to 132 bytes, not {}", table.stride_bytes);
  return lines == 3 ? touch<3>(table, ids, distance) : touch<2>(table, ids, distance);
}

}  // namespace

BareKernel make_floor(const std::vector<BareTable>& tables, int distance) {
  return [tables, distance](const BareBatch& batch, float* out) {
    std::byte mix{};
    for (size_t t = 0; t < tables.size(); ++t) {
      const int32_t* offsets = &batch.offsets[t * batch.samples];
      mix ^=
          touch(tables[t], {batch.ids + offsets[0], batch.ids + offsets[batch.samples]}, distance);
    }
    const int64_t columns = tables.back().output_column + tables.back().dim;
    std::memset(out, std::to_integer<int>(mix), batch.samples * columns * sizeof(float));
  };
}

}  // namespace shardwright::bench
