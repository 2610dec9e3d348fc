#include "shardwright/planner/merged_ties.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <unordered_set>

#include <fmt/format.h>

#include "shardwright/core/limits.h"
#include "shardwright/core/ties.h"
#include "shardwright/core/wrapped_names.h"

namespace shardwright::planning {
namespace {

void add_features(const TableConfig& from, size_t index, int64_t batch_size, TableConfig& to) {
  to.batch_sizes.resize(to.feature_names.size(), batch_size);
  for (size_t f = 0; f < from.feature_names.size(); ++f) {
    int64_t bags = from.bags_per_batch(f, batch_size);
    double factor = from.pooling_factors[f];
    if (from.pooling == Pooling::kNone && to.pooling != Pooling::kNone) {
      // As bags: the same ids, and a row of output for each id that the buffers must have room for.
      const double rows =
          std::ceil(2 * factor * static_cast<double>(bags)) + static_cast<double>(bags);
      factor *= static_cast<double>(bags) / rows;
      bags = static_cast<int64_t>(std::min<double>(rows, kMaxBatchSize));
    }
    to.feature_names.push_back(fmt::format("tied {} {}", index, f));
    to.pooling_factors.push_back(factor);
    to.batch_sizes.push_back(bags);
    if (!to.max_feature_lengths.empty()) to.max_feature_lengths.push_back(0);
  }
  to.is_weighted |= from.is_weighted;
}

// By owner, the tables that will have its shards, itself first.
std::map<size_t, std::vector<size_t>> list_groups(const Model& model,
                                                  const PlannerOptions& options) {
  const std::vector<TableRef> tables = list_tables(model);
  const std::vector<size_t> owners = tie_owners(model);
  std::unordered_set<std::string> pinned;
  const ShardingPlan pins = options.pinned.value_or(ShardingPlan{});
  for (const TableSharding& table : pins.tables) {
    pinned.insert(without_wrappers(table.module_path) + "/" + table.table);
  }
  const auto is_pinned = [&](size_t t) {
    return pinned.contains(without_wrappers(tables[t].module->path) + "/" + tables[t].config->name);
  };
  std::map<size_t, std::vector<size_t>> groups;
  for (size_t t = 0; t < tables.size(); ++t) {
    const TableConfig& table = *tables[t].config;
    if (owners[t] == t || !can_share_rows(table) || is_pinned(t) || is_pinned(owners[t])) continue;
    if (table.constraints != Constraints() &&
        table.constraints != tables[owners[t]].config->constraints) {
      continue;
    }
    groups.try_emplace(owners[t], std::vector{owners[t]}).first->second.push_back(t);
  }
  return groups;
}

}  // namespace

std::optional<MergedTies> merge_ties(const Model& model, const PlannerOptions& options) {
  if (options.needs_torchrec_plan()) return {};
  const std::map<size_t, std::vector<size_t>> groups = list_groups(model, options);
  if (groups.empty()) return {};

  const std::vector<TableRef> tables = list_tables(model);
  MergedTies merged{{.batch_size = model.batch_size}, std::vector<size_t>(tables.size())};
  std::map<size_t, size_t> host_of;  // The member that stands for a group.
  std::map<size_t, TableConfig> hosts;
  for (const auto& [owner, members] : groups) {
    const auto pooled = std::ranges::find_if(
        members, [&](size_t t) { return tables[t].config->pooling != Pooling::kNone; });
    const size_t host = pooled == members.end() ? owner : *pooled;
    TableConfig& table = hosts[host] = *tables[host].config;
    table.constraints = tables[owner].config->constraints;
    for (const size_t t : members) {
      host_of[t] = host;
      merged.is_exact &= tables[t].module->kind == tables[host].module->kind &&
                         tables[t].config->is_weighted == tables[host].config->is_weighted;
      if (t != host) add_features(*tables[t].config, t, model.batch_size, table);
    }
  }
  for (size_t t = 0; t < tables.size(); ++t) {
    if (host_of.contains(t) && host_of[t] != t) continue;
    const ModuleConfig& module = *tables[t].module;
    std::vector<ModuleConfig>& modules = merged.model.modules;
    if (modules.empty() || modules.back().path != module.path) {
      modules.push_back({module.path, module.kind});
    }
    modules.back().tables.push_back(hosts.contains(t) ? hosts[t] : *tables[t].config);
    modules.back().tables.back().tied_to.reset();
    merged.merged_of[t] = merged.original_of.size();
    merged.original_of.push_back(t);
  }
  for (const auto& [t, host] : host_of) merged.merged_of[t] = merged.merged_of[host];
  return merged;
}

}  // namespace shardwright::planning
