// Rivals that are only a loop over tables: no checks, no keys, no shards, and nothing allocated.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardwright/core/row_format.h"

namespace shardwright::bench {

// Stored rows, packed to 4 bytes, on huge pages. It has one feature, pooled by SUM.
struct BareTable {
  const std::byte* data;
  DataType type;
  int64_t rows;
  int64_t dim;
  int64_t stride_bytes;
  int64_t output_column;
};

struct BareBatch {
  int64_t samples;
  const int32_t* ids;
  std::vector<int32_t> offsets;  // [tables x samples + 1]
};

// Writes an fp32 matrix of [samples, the sum of the dims].
using BareKernel = std::function<void(const BareBatch& batch, float* out)>;

// FBGEMM's generated kernels, from the last of `libraries`. The others are what that one needs.
BareKernel make_fbgemm(const std::vector<BareTable>& tables,
                       const std::vector<std::string>& libraries);

// What no lookup can avoid: it reads one byte of each cache line of each row, prefetching
// `distance` ids ahead, and fills the output in one sweep. It decodes nothing and ignores bags.
BareKernel make_floor(const std::vector<BareTable>& tables, int distance);

}  // namespace shardwright::bench
