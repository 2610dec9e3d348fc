#include <algorithm>
#include <cstring>

#include "bench/lookup/worker/bare_kernel.h"

namespace shardwright::bench {
namespace {

constexpr int64_t kCacheLineBytes = 64;

template <typename Visit>
void for_each_line(const BareTable& table, int64_t id, const Visit& visit) {
  const std::byte* row = table.data + id * table.stride_bytes;
  for (int64_t at = 0; at < table.stride_bytes - 4; at += kCacheLineBytes) visit(row + at);
  visit(row + table.stride_bytes - 1);
}

std::byte touch(const BareTable table, const int32_t* ids, int64_t count, int64_t distance) {
  const auto prefetch = [](const std::byte* at) { __builtin_prefetch(at); };
  for (int64_t i = 0; i < std::min(count, distance); ++i) for_each_line(table, ids[i], prefetch);
  std::byte mix{};
  for (int64_t i = 0; i < count; ++i) {
    if (distance > 0 && i + distance < count) for_each_line(table, ids[i + distance], prefetch);
    for_each_line(table, ids[i], [&](const std::byte* at) { mix ^= *at; });
  }
  return mix;
}

}  // namespace

BareKernel make_floor(const std::vector<BareTable>& tables, int distance) {
  return [tables, distance](const BareBatch& batch, float* out) {
    std::byte mix{};
    for (size_t t = 0; t < tables.size(); ++t) {
      const int32_t* offsets = &batch.offsets[t * batch.samples];
      mix ^= touch(tables[t], batch.ids + offsets[0], offsets[batch.samples] - offsets[0], distance);
    }
    const int64_t columns = tables.back().output_column + tables.back().dim;
    std::memset(out, std::to_integer<int>(mix), batch.samples * columns * sizeof(float));
  };
}

}  // namespace shardwright::bench
