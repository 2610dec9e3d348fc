// What a package's dense layers cost a server, measured on this machine.

#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "shardwright/core/model.h"

namespace shardwright::server {

struct DenseCost {
  double ms = 0;  // For one query.
  int64_t file_bytes = 0;
  double input_bytes = 0;     // Of a query's dense inputs.
  double output_bytes = 0;    // Of its answer. 0: not known.
  int64_t timed_samples = 0;  // If it is not the batch size, the time was scaled. 0: not timed.
};

// For the tables' batch size. Unless the time is stated, it runs any package's example, repeated to
// about that size if it can be, on as many threads as LibTorch is set to use. It reads no rows.
DenseCost dense_cost(const std::optional<std::filesystem::path>& package, const Model& tables,
                     std::optional<double> stated_ms);

}  // namespace shardwright::server
