#include "shardwright/quant/aliased_weights.h"

#include <algorithm>

#include "shardwright/core/error.h"
#include "shardwright/core/ties.h"
#include "shardwright/core/wrapped_names.h"
#include "shardwright/quant/checkpoint_names.h"

namespace shardwright {

AliasedWeights::AliasedWeights(const WeightSource& source, const Model& model) : source_(source) {
  const auto is_missing = [&](TableRef table) {
    return prefix_of(table).empty() || table.module->kind == ModuleKind::kPositionWeighted ||
           table.config->id_map;
  };
  if (std::ranges::none_of(list_tables(model), is_missing)) return;
  add_wrapped_names(model);
  add_tied_names(model);
}

const std::string& AliasedWeights::stored_name(const std::string& name) const {
  const auto found = stored_names_.find(name);
  return found == stored_names_.end() ? name : found->second;
}

std::string AliasedWeights::prefix_of(TableRef table) const {
  for (std::string& prefix : table_prefixes(table)) {
    if (find(prefix + kWeightSuffix)) return std::move(prefix);
  }
  return {};
}

// A tensor that is there under one of its own names is not looked for under others, nor are the
// scales of such a table: a file may hold a second model, such as "model.ebc" beside "ebc".
void AliasedWeights::add_wrapped_names(const Model& model) {
  std::vector<std::string> wanted;
  const auto want = [&](std::vector<std::string> names, bool is_there) {
    for (std::string& name : names) {
      if (!is_there || source_.find(name)) wanted.push_back(std::move(name));
    }
  };
  for (const TableRef table : list_tables(model)) {
    want(table_tensor_names(table), !prefix_of(table).empty());
    const std::vector<std::string> map = id_map_tensor_names(table);
    want(map, map.empty() || find(map.front()));
    for (size_t f = 0; f < table.config->max_feature_lengths.size(); ++f) {
      const std::vector<std::string> names =
          position_weight_names(*table.module, table.config->feature_names[f]);
      want(names,
           table.config->position_weight_count(f) == 0 ||
               std::ranges::any_of(names, [&](const auto& n) { return find(n).has_value(); }));
    }
  }
  try {
    const auto matches = match_wrapped_names(wanted, source_.names());
    stored_names_.insert(matches.begin(), matches.end());
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", printable(origin()), error.what());
  }
}

void AliasedWeights::add_tied_names(const Model& model) {
  const std::vector<TableRef> tables = list_tables(model);
  const std::vector<size_t> owners = tie_owners(model);
  std::vector<std::string> stored(
      tables.size());  // By owner: the prefix of the first that is there.
  for (size_t t = 0; t < tables.size(); ++t) {
    if (stored[owners[t]].empty()) stored[owners[t]] = prefix_of(tables[t]);
  }
  for (size_t t = 0; t < tables.size(); ++t) {
    if (stored[owners[t]].empty() || !prefix_of(tables[t]).empty()) continue;
    for (const char* suffix : {kWeightSuffix, kScaleSuffix, kBiasSuffix}) {
      const std::string name = stored[owners[t]] + suffix;
      stored_names_[table_prefixes(tables[t]).front() + suffix] = stored_name(name);
    }
  }
}

}  // namespace shardwright
