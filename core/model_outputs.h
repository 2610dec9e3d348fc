// What a model returns. Names, widths and order come from the model alone, never from a plan.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardwright/core/model.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright {

// One feature looked up in one table.
struct ModelOutput {
  std::string name;  // "feature", or "feature@table" if several of the module's tables read it.
  std::string full_name;  // "<module path>/<name>", unique in the model.
  size_t module = 0;
  size_t table = 0;    // A table index.
  size_t feature = 0;  // Within the table's feature_names.
  int64_t dim = 0;
  bool is_sequence = false;
};

// In table order, then feature order, as in a float TorchRec model.
std::vector<ModelOutput> list_outputs(const Model& model);

// One output of one batch.
struct NamedOutput {
  std::string full_name;
  TensorView values;                  // [batch, dim] if pooled, else [ids, dim]. May be strided.
  std::optional<TensorView> lengths;  // int64 [batch], for a sequence.
};

}  // namespace shardwright
