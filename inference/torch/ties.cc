#include "shardwright/inference/torch/ties.h"

#include <map>
#include <string>
#include <utility>

#include <c10/util/Exception.h>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// The memory of a float weight and its layout, or an engine and the name there of the tie's owner.
using Identity = std::pair<const void*, std::string>;

Identity identity_of(const at::Tensor& weight) {
  if (weight.is_meta() || !weight.has_storage()) return {weight.unsafeGetTensorImpl(), ""};
  return {weight.const_data_ptr(),
          c10::str(weight.scalar_type(), weight.sizes(), weight.strides())};
}

Identity identity_of(const CollectionTables& tables, size_t index) {
  if (!tables.quantized()) return identity_of(tables.floats()[index].weight);
  const ModuleConfig& module = tables.quantized()->config();
  const TableConfig& table = module.tables[index];
  return {&tables.quantized()->engine.model(),
          table.tied_to.value_or(TableRef{&module, &table}.full_name())};
}

}  // namespace

void state_ties(const std::vector<FoundCollection>& collections, Model& model) {
  std::map<Identity, std::string> owners;
  for (size_t m = 0; m < collections.size(); ++m) {
    ModuleConfig& module = model.modules[m];
    for (size_t t = 0; t < module.tables.size(); ++t) {
      TableConfig& table = module.tables[t];
      table.tied_to.reset();
      if (table.num_embeddings_post_pruning) continue;
      const auto [owner, is_new] = owners.try_emplace(identity_of(*collections[m].tables, t),
                                                      TableRef{&module, &table}.full_name());
      if (!is_new) table.tied_to = owner->second;
    }
  }
  untie_other_types(model);
}

void untie_other_types(Model& model) {
  std::map<std::string, DataType> types;
  for (ModuleConfig& module : model.modules) {
    for (TableConfig& table : module.tables) {
      const TableRef ref{&module, &table};
      types[ref.full_name()] = table.type();
      if (!table.tied_to || types.at(*table.tied_to) == table.type()) continue;
      TORCH_WARN(ref.label(), " shares its weight with ", in_quotes(*table.tied_to),
                 " but has another type, so each gets a copy, and must be updated by itself");
      table.tied_to.reset();
    }
  }
}

void warn_of_dense_ties(const std::vector<FoundCollection>& collections,
                        const NamedTensors& dense) {
  std::map<const void*, std::string> names;
  for (const auto& [name, tensor] : dense) names.emplace(identity_of(tensor).first, name);
  for (const FoundCollection& collection : collections) {
    for (const FloatTable& table : collection.tables->floats()) {
      const auto found = names.find(identity_of(table.weight).first);
      if (found == names.end()) continue;
      TORCH_WARN(in_quotes(found->second), " shares its weight with a table of ",
                 in_quotes(collection.path), ", and will keep its values when the table changes");
    }
  }
}

}  // namespace shardwright
