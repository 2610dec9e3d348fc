// Times the GPU's part of a request on one rank: the scan of the lengths, the upload of the tasks,
// and the lookup.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardwright/core/row_format.h"
#include "shardwright/quant/cuda/gpu.h"

namespace shardwright::cuda {

struct BenchTable {
  DataType type = DataType::kInt8;
  int64_t dim = 0;
};

// Ids are uniform int32, lengths are all alike, pooling is SUM and the output is fp32.
struct BenchWorkload {
  std::string name;
  std::vector<BenchTable> tables;
  int64_t rows = 0;
  int64_t batch_size = 0;
  int64_t bag_length = 0;

  int64_t ids() const { return std::ssize(tables) * batch_size * bag_length; }
  // What any kernel must move: unpadded rows, ids, lengths and the output.
  int64_t useful_bytes() const;
};

// Every one has far more rows than a GPU's cache holds.
std::vector<BenchWorkload> bench_workloads();

// The median over several runs of `calls` calls each, which are queued without waiting. Throws if a
// result is wrong.
double seconds_per_call(const BenchWorkload& workload, int calls, Gpu& gpu);

}  // namespace shardwright::cuda
