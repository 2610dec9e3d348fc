#include "shardwright/core/model.h"

#include <algorithm>
#include <string_view>
#include <unordered_set>

#include <fmt/format.h>

#include "shardwright/core/error.h"
#include "shardwright/core/id_index.h"
#include "shardwright/core/limits.h"
#include "shardwright/core/model_outputs.h"
#include "shardwright/core/ties.h"

namespace shardwright {
namespace {

void require_range(TableRef table, std::string_view field, int64_t value, int64_t least,
                   int64_t most) {
  if (value >= least && value <= most) return;
  refuse("{}: {} is {}, but must be from {} to {}", table.label(), field, value, least, most);
}

void fill_defaults(ModuleKind kind, TableConfig& table) {
  if (kind == ModuleKind::kSequence && table.pooling == Pooling::kSum) {
    table.pooling = Pooling::kNone;
  }
  if (table.feature_names.empty()) {
    const size_t features = std::max<size_t>(table.pooling_factors.size(), 1);
    for (size_t f = 0; f < features; ++f) {
      table.feature_names.push_back(features == 1 ? table.name
                                                  : fmt::format("{}_f{}", table.name, f));
    }
  }
  if (table.pooling_factors.empty()) table.pooling_factors.assign(table.feature_names.size(), 1.0);
}

void check_shape(TableRef ref) {
  const TableConfig& table = *ref.config;
  require_range(ref, "embedding_dim", table.embedding_dim, 1, kMaxEmbeddingDim);
  require_range(ref, "num_embeddings", table.num_embeddings, 1, kMaxTableBytes);
  require_range(ref, "num_embeddings_post_pruning", table.rows(), 1, table.num_embeddings);
  if (saturating_mul(table.rows(), row_bytes(table.type(), table.embedding_dim)) > kMaxTableBytes) {
    refuse("{}: {} rows of {} {} values exceed the limit of 2^60 bytes for a table", ref.label(),
           table.rows(), table.embedding_dim, table.type());
  }
}

void check_pooling(TableRef ref) {
  const TableConfig& table = *ref.config;
  const ModuleKind kind = ref.module->kind;
  const bool sequence = kind == ModuleKind::kSequence;
  if (sequence != (table.pooling == Pooling::kNone)) {
    refuse("{}: pooling is {}, but tables of an {} take {}", ref.label(), table.pooling,
           sequence ? kind : ModuleKind::kPooled, sequence ? "NONE" : "SUM or MEAN");
  }
  if (sequence && table.is_weighted) {
    refuse("{}: is_weighted is true, but an {} does not apply weights", ref.label(), kind);
  }
  if (kind != ModuleKind::kPositionWeighted && !table.max_feature_lengths.empty()) {
    refuse("{}: max_feature_lengths needs a module of kind {}, not {}", ref.label(),
           ModuleKind::kPositionWeighted, kind);
  }
}

void check_features(TableRef ref) {
  const TableConfig& table = *ref.config;
  std::unordered_set<std::string_view> names;
  for (const std::string& name : table.feature_names) {
    if (name.empty()) refuse("{}: a feature name is empty", ref.label());
    if (!names.insert(name).second) {
      refuse("{}: feature {} is listed twice", ref.label(), in_quotes(name));
    }
  }
  const auto require_one_each = [&](std::string_view field, size_t entries) {
    if (entries == 0 || entries == names.size()) return;
    refuse("{}: {} has length {}, but needs one entry for each of {}", ref.label(), field, entries,
           counted(std::ssize(names), "feature"));
  };
  require_one_each("pooling_factors", table.pooling_factors.size());
  require_one_each("batch_sizes", table.batch_sizes.size());
  require_one_each("max_feature_lengths", table.max_feature_lengths.size());
  for (const double factor : table.pooling_factors) {
    if (!(factor >= 0 && factor <= kMaxBatchSize)) {
      refuse("{}: a pooling factor is {}, but must be from 0 to {}", ref.label(), factor,
             kMaxBatchSize);
    }
  }
  if (const double exponent = table.zipf_exponent.value_or(0);
      !(exponent >= 0 && exponent <= kMaxZipfExponent)) {
    refuse("{}: zipf_exponent is {}, but must be from 0 to {}", ref.label(), exponent,
           kMaxZipfExponent);
  }
  for (const int64_t bags : table.batch_sizes) {
    require_range(ref, "an entry of batch_sizes", bags, 1, kMaxBatchSize);
  }
  for (const int64_t length : table.max_feature_lengths) {
    require_range(ref, "an entry of max_feature_lengths", length, 0, kMaxBatchSize);
  }
}

void check_constraints(TableRef ref) {
  const Constraints& constraints = ref.config->constraints;
  if (constraints.min_partition) {
    require_range(ref, "min_partition", *constraints.min_partition, 1, kMaxEmbeddingDim);
  }
  for (const int rank : constraints.ranks.value_or(std::vector<int>{})) {
    require_range(ref, "an entry of constraints.ranks", rank, 0, kMaxWorldSize - 1);
  }
}

void complete_module(ModuleConfig& module) {
  if (module.tables.empty()) refuse("module {} has no tables", in_quotes(module.path));
  if (module.is_plain && (module.tables.size() > 1 ||
                          module.kind == ModuleKind::kPositionWeighted || module.path.empty())) {
    refuse("module {} is an EmbeddingBag or an Embedding, so it needs a path, and one table",
           in_quotes(module.path));
  }
  std::unordered_set<std::string_view> names;
  for (TableConfig& table : module.tables) {
    if (table.name.empty()) refuse("a table of module {} has no name", in_quotes(module.path));
    const TableRef ref{&module, &table};
    if (!names.insert(table.name).second) refuse("{} is declared twice", ref.label());
    fill_defaults(module.kind, table);
    check_shape(ref);
    check_pooling(ref);
    check_features(ref);
    check_constraints(ref);
    if (const std::string fault = table.id_map ? find_id_map_fault(table) : ""; !fault.empty()) {
      refuse("{}: id_map: {}", ref.label(), fault);
    }
  }
}

// Names may hold '@' and '/', so two different outputs could end up with the same one.
void check_output_names(const Model& model) {
  const std::vector<ModelOutput> outputs = list_outputs(model);
  std::unordered_set<std::string> names;
  const auto claim = [&](const std::string& name) {
    if (names.insert(name).second) return;
    refuse("two outputs would share the name {}; rename a feature, table or module",
           in_quotes(name));
  };
  for (const ModelOutput& output : outputs) {
    claim(output.full_name);
    if (output.is_sequence) claim(output.full_name + ".lengths");
  }
}

}  // namespace

bool Constraints::allows(ShardingType type) const {
  return !sharding_types || std::ranges::find(*sharding_types, type) != sharding_types->end();
}

bool Constraints::allows_rank(int rank) const {
  return !ranks || std::ranges::find(*ranks, rank) != ranks->end();
}

std::string TableRef::label() const {
  if (module->path.empty()) return "table " + in_quotes(config->name);
  return fmt::format("table {} in {}", in_quotes(config->name), in_quotes(module->path));
}

double TableConfig::ids_per_batch(int64_t batch_size) const {
  double ids = 0;
  for (size_t f = 0; f < feature_names.size(); ++f) {
    ids += static_cast<double>(bags_per_batch(f, batch_size)) * pooling_factors[f];
  }
  return ids;
}

Model complete_model(Model model) {
  if (model.batch_size < 1 || model.batch_size > kMaxBatchSize) {
    refuse("batch_size is {}, but must be from 1 to {}", model.batch_size, kMaxBatchSize);
  }
  const int64_t tables = std::ssize(list_tables(model));
  if (tables == 0) refuse("the model has no tables");
  if (tables > kMaxTables) refuse("the model has {} tables; the limit is {}", tables, kMaxTables);
  std::unordered_set<std::string_view> paths;
  for (ModuleConfig& module : model.modules) {
    if (!paths.insert(module.path).second) {
      refuse("module {} is declared twice", in_quotes(module.path));
    }
    complete_module(module);
  }
  check_output_names(model);
  tie_owners(model);
  return model;
}

void state_data_types(Model& model) {
  for (ModuleConfig& module : model.modules) {
    for (TableConfig& table : module.tables) table.data_type = table.type();
  }
}

std::vector<std::string> module_paths(const Model& model) {
  std::vector<std::string> paths(model.modules.size());
  std::ranges::transform(model.modules, paths.begin(), &ModuleConfig::path);
  return paths;
}

std::vector<TableRef> list_tables(const Model& model) {
  std::vector<TableRef> tables;
  for (const ModuleConfig& module : model.modules) {
    for (const TableConfig& table : module.tables) tables.push_back({&module, &table});
  }
  return tables;
}

}  // namespace shardwright
