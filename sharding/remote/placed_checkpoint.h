// What every process of a fleet works out by itself from the same checkpoint and plan.

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardwright/sharding/store/version.h"

namespace shardwright {

// It validates the plan, and reads no table. The source must outlive it.
struct PlacedCheckpoint {
  explicit PlacedCheckpoint(LoadInputs inputs);

  Version version;  // Without weights.
  std::shared_ptr<const Model> model;
  std::vector<TableReader> readers;
  std::vector<bool> has_remapping;
  uint64_t digest = 0;  // Of all that a caller and a rank must agree on.
};

}  // namespace shardwright
