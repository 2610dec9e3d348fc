#pragma once

#include <cstdint>

namespace shardwright {

// Names one state of a model's weights. Ranks that have the same weights have the same name.
struct VersionId {
  uint64_t load_digest = 0;  // Of the model, plan and weights as loaded. 0 outside a group.
  int64_t updates = 0;       // Since then.

  bool operator==(const VersionId&) const = default;
};

}  // namespace shardwright
