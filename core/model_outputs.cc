#include "shardwright/core/model_outputs.h"

#include <string_view>
#include <unordered_map>

namespace shardwright {

std::vector<ModelOutput> list_outputs(const Model& model) {
  std::vector<ModelOutput> outputs;
  size_t table_index = 0;
  for (size_t m = 0; m < model.modules.size(); ++m) {
    const ModuleConfig& module = model.modules[m];
    std::unordered_map<std::string_view, int> readers;
    for (const TableConfig& table : module.tables) {
      for (const std::string& feature : table.feature_names) ++readers[feature];
    }
    for (const TableConfig& table : module.tables) {
      for (size_t f = 0; f < table.feature_names.size(); ++f) {
        std::string name = table.feature_names[f];
        if (readers[name] > 1) name += "@" + table.name;
        outputs.push_back({.name = name,
                           .full_name = module.path + "/" + name,
                           .module = m,
                           .table = table_index,
                           .feature = f,
                           .dim = table.embedding_dim,
                           .is_sequence = table.pooling == Pooling::kNone});
      }
      ++table_index;
    }
  }
  return outputs;
}

}  // namespace shardwright
