#include "shardwright/planner/spilling.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "shardwright/core/cache_layout.h"
#include "shardwright/core/error.h"
#include "shardwright/core/footprint.h"
#include "shardwright/planner/cache_budget.h"

namespace shardwright::planning {
namespace {

// The shares of the memory that step 1 tries. Some slack spares the search many cuts, and step 3
// takes it up. The second is for hosts whose memory leaves no slack.
constexpr std::array kFillings = {0.97, 1.0, 0.9, 0.7, 0.4, 0.15, 0.03};

ShardTraffic traffic_of(const TableConfig& table, const Topology& topology) {
  return {&table, whole_block(table), shard_load(topology, {}, 0).batches};
}

int64_t spill_limit_bytes(const Topology& topology) {
  return topology.spill == Spill::kHost ? topology.host_memory_bytes.value_or(kUnlimited)
                                        : kUnlimited;
}

Model untie(Model model) {
  for (ModuleConfig& module : model.modules) {
    for (TableConfig& table : module.tables) table.tied_to.reset();
  }
  return model;
}

class SpillPlanner {
 public:
  SpillPlanner(const Model& model, const Topology& topology, const PlannerOptions& options)
      : model_(model),
        untied_(untie(model)),
        topology_(topology),
        options_(options),
        costs_(topology, model.batch_size),
        plain_(make_problem(model, topology, options)) {
    for (size_t t = 0; t < plain_.tables.size(); ++t) {
      if (is_free(t)) tables_.push_back(traffic_of(*plain_.tables[t].config, topology));
    }
  }

  std::optional<Found> run(Goal goal) const {
    const bool has_limit = spill_limit_bytes(topology_) != kUnlimited;
    if (goal == Goal::kAnyPlan && !has_limit) return place(smallest_shares(), goal);
    const CacheBudget budget(tables_, topology_, costs_);
    const double room = room_for_rows_bytes();
    for (const double filling : kFillings) {
      const auto storage = budget.share(std::llround(std::clamp(filling * room, 0.0, 0x1p62)),
                                        room_on_hosts_bytes());
      if (!storage) continue;
      if (auto found = place(shares_of(*storage), goal)) return found;
    }
    return place(smallest_shares(), goal);
  }

  CachedShares smallest_shares() const {
    CachedShares shares;
    for (const ShardTraffic& table : tables_) {
      const CacheSizes sizes(*table.table, table.block, alignment(), topology_.spill);
      if (sizes.least_bytes() < shard_rows_bytes(*table.table, table.block, alignment()))
        shares[table.table] = 0;
    }
    return shares;
  }

 private:
  bool is_free(size_t table) const { return plain_.pinned[table].shards.empty(); }
  int64_t alignment() const { return topology_.resident_row_alignment(); }

  double room_for_rows_bytes() const {
    double bytes = 0;
    for (const Rank& rank : plain_.ranks) bytes += std::max(rank.room_bytes, 0.0);
    for (const ShardTraffic& table : tables_) {
      bytes -= static_cast<double>(
          whole_cost(*table.table, ShardingType::kTableWise, *plain_.costs).bytes -
          shard_rows_bytes(*table.table, table.block, alignment()));
    }
    return bytes;
  }

  int64_t room_on_hosts_bytes() const {
    int64_t bytes = saturating_mul(spill_limit_bytes(topology_), topology_.host_count());
    for (const Footprint& rank : rank_footprints(untied_, topology_, plain_.pinned))
      bytes -= rank.host_bytes;
    return bytes;
  }

  CachedShares shares_of(std::span<const ShardStorage> storage) const {
    CachedShares shares;
    for (size_t t = 0; t < tables_.size(); ++t) {
      if (storage[t].spills())
        shares[tables_[t].table] =
            costs_.cached_share(*tables_[t].table, {tables_[t].block, 0, storage[t]});
    }
    return shares;
  }

  std::optional<Found> place(const CachedShares& shares, Goal goal) const {
    PlannerOptions options = options_;
    // Step 3 gives the caches whatever a frugal plan would save.
    options.tolerance = 0;
    Found found = search_plan(model_, topology_, options, goal, shares);
    if (!found.placement) return std::nullopt;
    Placement& placement = *found.placement;
    for (size_t t = 0; t < placement.size(); ++t) {
      const TableConfig& table = *plain_.tables[t].config;
      for (Shard& shard : shares.contains(&table) ? placement[t].shards : std::span<Shard>()) {
        shard.storage = storage_for_share(table, shard, topology_, shares.at(&table));
      }
    }
    return refill(placement) ? std::optional(std::move(found)) : std::nullopt;
  }

  // Step 3. Returns whether each host has room for what spills.
  bool refill(Placement& placement) const {
    const std::vector<Footprint> footprints = rank_footprints(untied_, topology_, placement);
    std::vector<int64_t> free_on_host(topology_.host_count(), spill_limit_bytes(topology_));
    for (int rank = 0; rank < topology_.world_size; ++rank)
      free_on_host[topology_.host_of(rank)] -= footprints[rank].host_bytes;

    std::vector<std::vector<Shard*>> shards(topology_.world_size);
    std::vector<std::vector<ShardTraffic>> traffic(topology_.world_size);
    for (size_t t = 0; t < placement.size(); ++t) {
      const Replicas replicas = replicas_of(placement[t]);
      for (Shard& shard : is_free(t) ? placement[t].shards : std::span<Shard>()) {
        if (shard.rows == 0) continue;
        shards[shard.rank].push_back(&shard);
        traffic[shard.rank].push_back(
            {plain_.tables[t].config, shard, shard_load(topology_, replicas, shard.rank).batches});
      }
    }
    for (int rank = 0; rank < topology_.world_size; ++rank) {
      const int64_t free_bytes = topology_.capacity_bytes(rank) - footprints[rank].total_bytes();
      refill_rank(shards[rank], traffic[rank], free_bytes, free_on_host[topology_.host_of(rank)]);
    }
    return std::ranges::min(free_on_host) >= 0;
  }

  void refill_rank(std::span<Shard* const> shards, std::span<const ShardTraffic> traffic,
                   int64_t free_bytes, int64_t& free_on_host) const {
    const auto rows_bytes = [&](size_t s) {
      return shard_rows_bytes(*traffic[s].table, *shards[s], alignment());
    };
    const auto host_bytes = [&] {
      int64_t bytes = 0;
      for (size_t s = 0; s < shards.size(); ++s)
        bytes += shards[s]->storage.spill == Spill::kHost ? rows_bytes(s) : 0;
      return bytes;
    };
    for (size_t s = 0; s < shards.size(); ++s) {
      free_bytes += shards[s]->storage.spills() ? shards[s]->storage.cache_bytes : rows_bytes(s);
    }
    const int64_t before = host_bytes();
    const auto storage =
        CacheBudget(traffic, topology_, costs_)
            .share(free_bytes, saturating_add(before, std::max<int64_t>(free_on_host, 0)));
    if (!storage) return;
    for (size_t s = 0; s < shards.size(); ++s) shards[s]->storage = (*storage)[s];
    free_on_host += before - host_bytes();
  }

  const Model& model_;
  // A tie that the search could not merge saves nothing here, since its tables get caches apart.
  const Model untied_;
  const Topology& topology_;
  const PlannerOptions& options_;
  const SpillCosts costs_;
  const Problem plain_;
  std::vector<ShardTraffic> tables_;  // Those that are not pinned.
};

}  // namespace

bool may_spill(const Topology& topology, const PlannerOptions& options) {
  if (topology.spill == Spill::kNone) return false;
  if (topology.spill != spill_of(topology.compute_device)) {
    refuse("spill is {}, but ranks on device {} spill to {}", topology.spill,
           topology.compute_device, spill_of(topology.compute_device));
  }
  if (options.needs_torchrec_plan()) {
    refuse("spill is {}, but TorchRec can neither execute nor price shards that spill",
           topology.spill);
  }
  return !topology.memory_bytes.empty();
}

std::optional<Found> place_with_spill(const Model& model, const Topology& topology,
                                      const PlannerOptions& options, Goal goal) {
  return SpillPlanner(model, topology, options).run(goal);
}

Problem make_smallest_problem(const Model& model, const Topology& topology,
                              const PlannerOptions& options) {
  return make_problem(model, topology, options,
                      SpillPlanner(model, topology, options).smallest_shares());
}

double least_spill_ms(const Model& model, const Topology& topology) {
  std::vector<ShardTraffic> tables;
  for (const TableRef table : list_tables(model))
    tables.push_back(traffic_of(*table.config, topology));
  int64_t memory_bytes = 0;
  for (int rank = 0; rank < topology.world_size; ++rank)
    memory_bytes = saturating_add(memory_bytes, topology.capacity_bytes(rank));
  return CacheBudget(tables, topology, SpillCosts(topology, model.batch_size))
      .least_added_ms(memory_bytes);
}

}  // namespace shardwright::planning
