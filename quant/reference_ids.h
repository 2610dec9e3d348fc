// The rows that an id map gives, found in TorchRec's own tensors and without an IdIndex.

#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>

#include "shardwright/quant/table_reader.h"

namespace shardwright {

// The row of each of `ids`, or kPrunedId. The reader's table has an id map.
std::unordered_map<int64_t, int64_t> reference_rows(const TableReader& reader,
                                                    std::span<const int64_t> ids);

}  // namespace shardwright
