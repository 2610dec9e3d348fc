#include "shardwright/core/plan_check.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <utility>

#include <fmt/ranges.h>

#include "shardwright/core/cache_layout.h"
#include "shardwright/core/error.h"
#include "shardwright/core/footprint.h"
#include "shardwright/core/limits.h"
#include "shardwright/core/shard_check.h"
#include "shardwright/core/wrapped_names.h"

namespace shardwright {
namespace {

using Violations = std::vector<std::string>;

constexpr size_t kMostListedInAnError = 20;

int64_t count_shards(const ShardingPlan& plan, int world_size) {
  int64_t shards = 0;
  for (const TableSharding& table : plan.tables) {
    const bool on_all = table.ranks.empty() && table.sharding_type == ShardingType::kReplicated;
    shards += on_all ? world_size : std::ssize(table.ranks);
  }
  return shards;
}

std::string unknown_table(const Model& model, const TableSharding& entry, bool suggest) {
  const auto module = std::ranges::find(model.modules, entry.module_path, &ModuleConfig::path);
  std::vector<std::string_view> known;
  if (module == model.modules.end()) {
    for (const ModuleConfig& other : model.modules) known.push_back(other.path);
    return fmt::format(
        "the plan puts table {} in module {}, which the model lacks; its nearest is {}",
        in_quotes(entry.table), in_quotes(entry.module_path),
        in_quotes(nearest_word(entry.module_path, known)));
  }
  if (suggest) {
    for (const TableConfig& table : module->tables) known.push_back(table.name);
  }
  return fmt::format("the plan names table {} in {}, which the model lacks{}",
                     in_quotes(entry.table), in_quotes(entry.module_path),
                     did_you_mean(entry.table, known));
}

// The model's paths for those of the plan that differ from them in wrappers.
std::unordered_map<std::string, std::string> match_paths(const Model& model,
                                                         const ShardingPlan& plan) {
  std::vector<std::string> planned;
  for (const TableSharding& entry : plan.tables) {
    if (planned.empty() || planned.back() != entry.module_path)
      planned.push_back(entry.module_path);
  }
  return match_wrapped_names(planned, module_paths(model));
}

// Each table's entry in the plan, or null.
std::vector<const TableSharding*> match_entries(const Model& model, const ShardingPlan& plan,
                                                Violations& violations) {
  const std::vector<TableRef> tables = list_tables(model);
  std::map<std::pair<std::string_view, std::string_view>, size_t> index;
  for (size_t t = 0; t < tables.size(); ++t) {
    index[{tables[t].module->path, tables[t].config->name}] = t;
  }
  const std::unordered_map<std::string, std::string> paths = match_paths(model, plan);
  std::vector<const TableSharding*> entries(tables.size());
  for (const TableSharding& entry : plan.tables) {
    const auto path = paths.find(entry.module_path);
    const auto found =
        index.find({path == paths.end() ? entry.module_path : path->second, entry.table});
    if (found == index.end()) {
      violations.push_back(unknown_table(model, entry, violations.size() < kMostListedInAnError));
    } else if (std::exchange(entries[found->second], &entry) != nullptr) {
      violations.push_back(tables[found->second].label() + ": the plan names it twice");
    }
  }
  return entries;
}

void check_constraints(TableRef table, const TablePlacement& placed, Violations& violations) {
  const Constraints& constraints = table.config->constraints;
  if (!constraints.allows(placed.sharding_type)) {
    violations.push_back(fmt::format("{}: it is {}, but its constraint sharding_types is [{}]",
                                     table.label(), placed.sharding_type,
                                     fmt::join(*constraints.sharding_types, ", ")));
  }
  std::set<int> forbidden;
  int64_t narrowest = table.config->embedding_dim;
  for (const Shard& shard : placed.shards) {
    if (shard.rows > 0 && !constraints.allows_rank(shard.rank)) forbidden.insert(shard.rank);
    narrowest = std::min(narrowest, shard.columns);
  }
  if (!forbidden.empty()) {
    violations.push_back(fmt::format("{}: it uses rank {}, but its constraint ranks is [{}]",
                                     table.label(), fmt::join(forbidden, " and "),
                                     fmt::join(*constraints.ranks, ", ")));
  }
  if (placed.sharding_type == ShardingType::kColumnWise &&
      narrowest < constraints.min_partition.value_or(1)) {
    violations.push_back(fmt::format("{}: a shard has {}, but its constraint min_partition is {}",
                                     table.label(), counted(narrowest, "column"),
                                     *constraints.min_partition));
  }
}

// Storage that cannot be is dropped, so that the shards can still be measured.
void check_storage(TableRef table, const Topology& topology, TablePlacement& placed,
                   Violations& violations) {
  const bool on_gpu = topology.compute_device == DeviceType::kCuda;
  std::string fault;
  for (Shard& shard : placed.shards) {
    const auto [spill, cache_bytes] = std::exchange(shard.storage, {});
    if (spill == Spill::kNone) {
      if (cache_bytes != 0) fault = "a shard has cache_bytes, but no spill";
    } else if (spill == Spill::kHost && !on_gpu) {
      continue;  // A plan for GPUs runs on a CPU too, whose memory is the host's.
    } else if (spill == Spill::kDisk && on_gpu) {
      fault = "a shard's spill is disk, which is for CPUs; a GPU spills to host";
    } else if (const int64_t least =
                   CacheSizes(*table.config, shard, topology.resident_row_alignment(), spill)
                       .least_bytes();
               cache_bytes < least) {
      fault = fmt::format("a shard's cache_bytes is {}, but with {} it must be at least {}",
                          cache_bytes, counted(shard.rows, "row"), least);
    } else {
      shard.storage = {spill, cache_bytes};
    }
  }
  if (!fault.empty()) violations.push_back(table.label() + ": " + fault);
}

void check_colocation(const std::vector<TableRef>& tables, const Placement& placement,
                      Violations& violations) {
  std::map<std::string_view, std::pair<TableRef, int>> homes;
  for (size_t t = 0; t < tables.size(); ++t) {
    const std::optional<std::string>& group = tables[t].config->constraints.colocate;
    if (!group) continue;
    for (const Shard& shard : placement[t].shards) {
      if (shard.rows == 0) continue;
      const auto [first, home] = homes.try_emplace(*group, tables[t], shard.rank).first->second;
      if (shard.rank == home) continue;
      violations.push_back(
          fmt::format("{}: it uses rank {}, but its colocate group {} is on rank {} with {}",
                      tables[t].label(), shard.rank, in_quotes(*group), home, first.label()));
      break;
    }
  }
}

void check_capacity(const Model& model, const Topology& topology, const Placement& placement,
                    Violations& violations) {
  const std::vector<Footprint> ranks = rank_footprints(model, topology, placement);
  for (int rank = 0; rank < topology.world_size; ++rank) {
    const int64_t needed = ranks[rank].total_bytes();
    const int64_t capacity = topology.capacity_bytes(rank);
    if (needed <= capacity) continue;
    violations.push_back(
        fmt::format("rank {} needs {} ({} of it buffers), but has {} after reserves: {} too few",
                    rank, format_bytes(needed), format_bytes(ranks[rank].buffer_bytes),
                    format_bytes(capacity), counted(needed - capacity, "byte")));
  }
  std::map<int, int64_t> hosts;
  for (int rank = 0; topology.host_memory_bytes && rank < topology.world_size; ++rank) {
    int64_t& spilled = hosts[topology.host_of(rank)];
    spilled = saturating_add(spilled, ranks[rank].host_bytes);
  }
  for (const auto& [host, spilled] : hosts) {
    if (spilled <= topology.host_memory_bytes) continue;
    violations.push_back(fmt::format("the ranks of host {} spill {}, but its host_memory is {}",
                                     host, format_bytes(spilled),
                                     format_bytes(topology.host_memory_bytes.value_or(0))));
  }
}

}  // namespace

PlanCheck check_plan(const Model& model, const Topology& topology, const ShardingPlan& plan,
                     PlanScope scope) {
  const std::vector<TableRef> tables = list_tables(model);
  Violations violations;
  Placement placement(tables.size());
  if (plan.world_size != 0 && plan.world_size != topology.world_size) {
    violations.push_back(fmt::format("the plan is for world_size {}, but the topology has {}",
                                     plan.world_size, topology.world_size));
  }
  if (const int64_t shards = count_shards(plan, topology.world_size); shards > kMaxShards) {
    violations.push_back(
        fmt::format("the plan has {} shards; the limit is {}", shards, kMaxShards));
    return {std::move(violations), std::move(placement)};
  }
  const std::vector<const TableSharding*> entries = match_entries(model, plan, violations);
  for (size_t t = 0; t < tables.size(); ++t) {
    if (entries[t] == nullptr) {
      if (scope == PlanScope::kWholeModel) {
        violations.push_back(tables[t].label() + ": it is missing from the plan");
      }
      continue;
    }
    ShardCheck check = check_shards(*tables[t].config, *entries[t], topology.world_size);
    for (const std::string& fault : check.faults) {
      violations.push_back(tables[t].label() + ": " + fault);
    }
    placement[t] = {entries[t]->sharding_type, std::move(check.shards)};
    check_constraints(tables[t], placement[t], violations);
    check_storage(tables[t], topology, placement[t], violations);
  }
  check_colocation(tables, placement, violations);
  check_capacity(model, topology, placement, violations);
  return {std::move(violations), std::move(placement)};
}

Placement place_plan(const Model& model, const Topology& topology, const ShardingPlan& plan,
                     PlanScope scope) {
  PlanCheck check = check_plan(model, topology, plan, scope);
  Violations& violations = check.violations;
  if (violations.empty()) return std::move(check.placement);
  if (violations.size() > kMostListedInAnError) {
    const size_t more = violations.size() - kMostListedInAnError;
    violations.resize(kMostListedInAnError);
    violations.push_back(fmt::format("and {} more", more));
  }
  refuse("the plan is invalid:\n  {}", fmt::join(violations, "\n  "));
}

}  // namespace shardwright
