#include "shardwright/core/ties.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include <fmt/format.h>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

void check_tie(TableRef table, TableRef owner) {
  const TableConfig& a = *table.config;
  const TableConfig& b = *owner.config;
  if (b.tied_to) {
    refuse("{} is tied to {}, which is itself tied to {}; name that one", table.label(),
           owner.label(), in_quotes(*b.tied_to));
  }
  if (a.num_embeddings_post_pruning || b.num_embeddings_post_pruning) {
    refuse("{} is tied to {}, but a pruned table cannot be tied", table.label(), owner.label());
  }
  if (a.id_map || b.id_map) {
    refuse("{} is tied to {}, but a table with an id_map cannot be tied", table.label(),
           owner.label());
  }
  if (a.num_embeddings == b.num_embeddings && a.embedding_dim == b.embedding_dim &&
      a.type() == b.type()) {
    return;
  }
  refuse("{} is {} x {} {}, but it is tied to {}, which is {} x {} {}", table.label(),
         a.num_embeddings, a.embedding_dim, a.type(), owner.label(), b.num_embeddings,
         b.embedding_dim, b.type());
}

}  // namespace

std::vector<size_t> tie_owners(const Model& model) {
  const std::vector<TableRef> tables = list_tables(model);
  std::vector<size_t> owners(tables.size());
  std::iota(owners.begin(), owners.end(), 0);
  if (std::ranges::none_of(tables, [](TableRef t) { return t.config->tied_to.has_value(); })) {
    return owners;
  }
  std::unordered_map<std::string, size_t> earlier;
  for (size_t t = 0; t < tables.size(); ++t) {
    if (const std::optional<std::string>& name = tables[t].config->tied_to) {
      const auto found = earlier.find(*name);
      if (found == earlier.end()) {
        refuse("{}: tied_to is {}, but must be the \"<module path>/<name>\" of an earlier table",
               tables[t].label(), in_quotes(*name));
      }
      check_tie(tables[t], tables[owners[t] = found->second]);
    }
    earlier.emplace(tables[t].full_name(), t);
  }
  return owners;
}

bool can_share_rows(const TableConfig& table) {
  return std::ranges::all_of(table.max_feature_lengths, [](int64_t count) { return count == 0; });
}

std::vector<bool> shares_rows(const Model& model, const Placement& placement) {
  const std::vector<TableRef> tables = list_tables(model);
  const std::vector<size_t> owners = tie_owners(model);
  std::vector<bool> shares(tables.size());
  for (size_t t = 0; t < tables.size(); ++t) {
    shares[t] = owners[t] != t && can_share_rows(*tables[t].config) &&
                placement[t].shards == placement[owners[t]].shards;
  }
  return shares;
}

std::vector<std::string> warn_of_ties_apart(const Model& model, const Placement& placement) {
  const std::vector<TableRef> tables = list_tables(model);
  const std::vector<size_t> owners = tie_owners(model);
  const std::vector<bool> shares = shares_rows(model, placement);
  std::vector<std::string> warnings;
  for (size_t t = 0; t < tables.size(); ++t) {
    if (owners[t] == t || shares[t] || !can_share_rows(*tables[t].config)) continue;
    warnings.push_back(fmt::format(
        "{} is tied to {}, but the plan places them apart, so their rows are in memory twice",
        tables[t].label(), tables[owners[t]].label()));
  }
  return warnings;
}

}  // namespace shardwright
