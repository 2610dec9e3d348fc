#include "shardwright/inference/checkpoint.h"

#include <map>
#include <string_view>
#include <unordered_set>
#include <utility>

#include <fmt/ranges.h>

#include "shardwright/core/error.h"
#include "shardwright/core/ties.h"
#include "shardwright/core/wrapped_names.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/formats/id_map_json.h"
#include "shardwright/quant/checkpoint_names.h"
#include "shardwright/sharding/store/resizing.h"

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
  if (!a.id_map || !b.id_map) return;
  // A file cannot say which rule for misses is wanted.
  const auto text_of = [](IdMapConfig map) {
    map.use_saved_segments = true;
    JsonWriter json;
    write_id_map(json, map);
    return json.finish();
  };
  require_equal("id_map", text_of(*a.id_map), text_of(*b.id_map));
}

// Calls visit(module, table, stored table) for each table that the checkpoint's config has too.
template <typename Visit>
void for_each_stored(Model& model, const Model& stored, const Visit& visit) {
  std::map<std::pair<std::string_view, std::string_view>, TableRef> stored_tables;
  for (const TableRef table : list_tables(stored)) {
    stored_tables[{table.module->path, table.config->name}] = table;
  }
  const auto paths = match_wrapped_names(module_paths(model), module_paths(stored));
  for (ModuleConfig& module : model.modules) {
    const std::string& path = paths.contains(module.path) ? paths.at(module.path) : module.path;
    for (TableConfig& table : module.tables) {
      const auto found = stored_tables.find({path, table.name});
      if (found != stored_tables.end()) visit(module, table, found->second);
    }
  }
}

}  // namespace

Model reconcile_with_checkpoint(Model model, const SafetensorsFile& checkpoint) {
  model = complete_model(std::move(model));
  const std::optional<Config> stored = stored_config(checkpoint);
  if (!stored) return model;
  const std::vector<size_t> owners = tie_owners(model);
  for_each_stored(model, stored->model,
                  [&](const ModuleConfig& module, TableConfig& table, TableRef found) {
                    if (!table.data_type) table.data_type = found.config->data_type;
                    require_agreement({&module, &table}, found, checkpoint.origin());
                  });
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

void reconcile_for_reload(const Model& model, const SafetensorsFile& checkpoint) {
  reconcile_with_checkpoint(with_embeddings(model, count_embeddings(model, checkpoint)),
                            checkpoint);
}

std::vector<std::string> adopt_id_maps(Model& model, const SafetensorsFile& checkpoint) {
  if (const std::optional<Config> stored = stored_config(checkpoint)) {
    for_each_stored(model, stored->model,
                    [](const ModuleConfig& /*module*/, TableConfig& table, TableRef found) {
                      if (!table.id_map) table.id_map = found.config->id_map;
                    });
  }
  std::unordered_set<std::string> held;
  for (const TensorSpec& tensor : checkpoint.tensors()) {
    if (tensor.type() == ScalarType::kInt64) held.insert(without_wrappers(tensor.name));
  }
  std::vector<std::string> warnings;
  for (const TableRef table : held.empty() ? std::vector<TableRef>() : list_tables(model)) {
    const auto note = [&](const std::string& name, std::string_view what) {
      if (table.config->id_map || !held.contains(without_wrappers(name))) return;
      warnings.push_back(
          fmt::format("{} has {} in {}, but its config states no id_map, so ids are taken as rows",
                      table.label(), what, in_quotes(name)));
    };
    note(id_map_tensor_names(table, IdMapKind::kSorted).front(), "a sorted managed-collision map");
    note(id_map_tensor_names(table, IdMapKind::kHashed).front(), "a hashed managed-collision map");
    note(id_map_tensor_names(table, IdMapKind::kKeys).front(), "the keys of a virtual table");
    note(itep_tensor_name(table), "an ITEP map");
  }
  return warnings;
}

}  // namespace shardwright
