// The arguments of nn.EmbeddingBag and nn.Embedding, as a batch.

#pragma once

#include <span>

#include "shardwright/core/batch.h"
#include "shardwright/core/model.h"
#include "shardwright/formats/dense_tensor.h"
#include "shardwright/formats/package_json.h"

namespace shardwright {

// It has one key, that of `table`, and may view `inputs`. Those have the lookup's tensors.
Batch make_plain_batch(const PackagedLookup& lookup, const TableConfig& table,
                       std::span<const DenseTensor> inputs);

}  // namespace shardwright
