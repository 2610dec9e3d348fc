// Builds the batch of a file in configs/cases/, whose README gives the steps.

#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "shardwright/core/batch.h"
#include "shardwright/formats/json.h"

namespace shardwright {

using Bags = std::vector<std::vector<int64_t>>;

// The ids that each sample has for the key.
Bags bags_of(const Batch& batch, std::string_view key);

// From a JSON batch, or a list of steps.
Batch build_case_batch(const JsonValue& json);

}  // namespace shardwright
