#include "shardwright/inference/checkpoint.h"

#include <map>
#include <string_view>
#include <utility>

#include <fmt/ranges.h>

#include "shardwright/core/error.h"
#include "shardwright/core/ties.h"
#include "shardwright/core/wrapped_names.h"
#include "shardwright/formats/config_json.h"

namespace shardwright {
namespace {

void require_agreement(TableRef table, TableRef stored, const std::string& origin) {
  const auto require_equal = [&](std::string_view field, const auto& ours, const auto& theirs) {
    if (ours == theirs) return;
    refuse("{}: the config has {} {}, but the metadata of {} has {}", table.label(), field, ours,
           printable(origin), theirs);
  };
  const TableConfig& a = *table.config;
  const TableConfig& b = *stored.config;
  require_equal("kind", table.module->kind, stored.module->kind);
  require_equal("num_embeddings", a.num_embeddings, b.num_embeddings);
  require_equal("num_embeddings_post_pruning", a.rows(), b.rows());
  require_equal("embedding_dim", a.embedding_dim, b.embedding_dim);
  if (b.data_type) require_equal("data_type", a.type(), b.type());
  require_equal("pooling", a.pooling, b.pooling);
  require_equal("is_weighted", a.is_weighted, b.is_weighted);
  require_equal("feature_names", a.feature_names, b.feature_names);
  require_equal("max_feature_lengths", a.max_feature_lengths, b.max_feature_lengths);
}

}  // namespace

Model reconcile_with_checkpoint(Model model, const SafetensorsFile& checkpoint) {
  model = complete_model(std::move(model));
  const std::optional<Config> stored = stored_config(checkpoint);
  if (!stored) return model;
  const std::vector<size_t> owners = tie_owners(model);
  std::map<std::pair<std::string_view, std::string_view>, TableRef> stored_tables;
  for (const TableRef table : list_tables(stored->model)) {
    stored_tables[{table.module->path, table.config->name}] = table;
  }
  const auto paths = match_wrapped_names(module_paths(model), module_paths(stored->model));
  for (ModuleConfig& module : model.modules) {
    const std::string& path = paths.contains(module.path) ? paths.at(module.path) : module.path;
    for (TableConfig& table : module.tables) {
      const auto found = stored_tables.find({path, table.name});
      if (found == stored_tables.end()) continue;
      if (!table.data_type) table.data_type = found->second.config->data_type;
      require_agreement({&module, &table}, found->second, checkpoint.origin());
    }
  }
  // A file that holds a tie once may describe only one of its tables.
  std::vector<TableConfig*> tables;
  for (ModuleConfig& module : model.modules) {
    for (TableConfig& table : module.tables) tables.push_back(&table);
  }
  for (const bool to_owners : {true, false}) {
    for (size_t t = 0; t < tables.size(); ++t) {
      TableConfig& to = *tables[to_owners ? owners[t] : t];
      if (!to.data_type) to.data_type = tables[to_owners ? t : owners[t]]->data_type;
    }
  }
  return model;
}

}  // namespace shardwright
