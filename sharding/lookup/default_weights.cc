#include "shardwright/sharding/lookup/default_weights.h"

#include <array>

#include "shardwright/core/routing.h"

namespace shardwright {
namespace {

bool weighs_only_plain_modules(const Model& model, const OutputLayout& layout) {
  const std::vector<TableRef> tables = list_tables(model);
  bool weighs_any = false;
  for (const OutputMatrix& matrix : layout.matrices) {
    for (const OutputSlot& slot : matrix.slots) {
      const auto [module, table] = tables[layout.outputs[slot.output].table];
      if (!takes_batch_weights(*table, module->kind)) continue;
      if (!module->is_plain) return false;
      weighs_any = true;
    }
  }
  return weighs_any;
}

}  // namespace

DefaultWeights::DefaultWeights(const Model& model, const OutputLayout& layout)
    : applies_(weighs_only_plain_modules(model, layout)) {}

const Batch* DefaultWeights::add_to(const Batch& batch, std::optional<Batch>& copy) const {
  static constexpr std::array kOne = {1.0F};
  if (batch.weights || !applies_) return &batch;
  copy.emplace(batch).weights = view_of(kOne);
  copy->weights->sizes[0] = batch.values.rows();
  copy->weights->strides[0] = 0;
  return &*copy;
}

}  // namespace shardwright
