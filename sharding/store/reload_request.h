#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "shardwright/core/error.h"
#include "shardwright/core/plan.h"
#include "shardwright/sharding/types/runtime_options.h"

namespace shardwright {

// The arguments of either ShardedModel::reload().
struct ReloadRequest {
  const WeightSource* source = nullptr;  // If null:
  std::filesystem::path checkpoint;
  std::optional<ShardingPlan> plan;
  ProgressCallback progress;

  // The result does not own `source`.
  std::shared_ptr<const WeightSource> open(const RuntimeOptions& options,
                                           const Model& model) const {
    if (source != nullptr) return {std::shared_ptr<void>(), source};
    if (!options.open_checkpoint) {
      refuse("the model cannot open files, because it was loaded without open_checkpoint");
    }
    return options.open_checkpoint(checkpoint, model);
  }
};

}  // namespace shardwright
