// A batch without weights gives each id of an nn.EmbeddingBag the weight 1.

#pragma once

#include <optional>

#include "shardwright/core/batch.h"
#include "shardwright/sharding/types/outputs.h"

namespace shardwright {

class DefaultWeights {
 public:
  DefaultWeights(const Model& model, const OutputLayout& layout);

  // `batch` itself, or else `copy`, which it fills.
  const Batch* add_to(const Batch& batch, std::optional<Batch>& copy) const;

 private:
  bool applies_;
};

}  // namespace shardwright
