#include "shardwright/planner/spilling_costs.h"

#include <cmath>
#include <utility>

#include "shardwright/core/cache_layout.h"

namespace shardwright::planning {
namespace {

class SpillingCostModel final : public CostModel {
 public:
  SpillingCostModel(std::unique_ptr<CostModel> base, Topology topology, CachedShares shares)
      : base_(std::move(base)), topology_(std::move(topology)), shares_(std::move(shares)) {}

  ShardCost shard_cost(const TableConfig& table, ShardingType type,
                       const Block& block) const override {
    return spilled(base_->shard_cost(table, type, block), table, {block}, {});
  }
  ShardCost replica_cost(const TableConfig& table, Replicas replicas, int rank) const override {
    return spilled(base_->replica_cost(table, replicas, rank), table, {whole_block(table), rank},
                   replicas);
  }

  ShardCost with_storage(ShardCost in_memory, const TableConfig& table, const Shard& shard,
                         Replicas replicas) const override {
    return base_->with_storage(in_memory, table, shard, replicas);
  }
  int64_t shared_bytes(const TableConfig& table, const Shard& shard) const override {
    return base_->shared_bytes(table, shard);
  }
  int64_t row_shard_overhead_bytes(const TableConfig& table) const override {
    return base_->row_shard_overhead_bytes(table);
  }
  RankCost rank_cost(int rank) const override { return base_->rank_cost(rank); }
  bool ranks_share_threads() const override { return base_->ranks_share_threads(); }
  double predicted_ms(std::span<const ShardCost> ranks) const override {
    return base_->predicted_ms(ranks);
  }

 private:
  ShardCost spilled(const ShardCost& in_memory, const TableConfig& table, Shard shard,
                    Replicas replicas) const {
    const auto share = shares_.find(&table);
    if (share != shares_.end())
      shard.storage = storage_for_share(table, shard, topology_, share->second);
    return with_storage(in_memory, table, shard, replicas);
  }

  const std::unique_ptr<CostModel> base_;
  const Topology topology_;
  const CachedShares shares_;
};

}  // namespace

ShardStorage storage_for_share(const TableConfig& table, const Block& block,
                               const Topology& topology, double cached_share) {
  if (block.rows == 0) return {};
  const CacheSizes sizes(table, block, topology.resident_row_alignment(), topology.spill);
  // The small amount keeps a share that came from a whole number of slots from rounding up.
  const double slots = std::ceil(cached_share * static_cast<double>(block.rows) * (1 - 1e-12));
  return {topology.spill, sizes.bytes_for(static_cast<int64_t>(slots))};
}

std::unique_ptr<CostModel> with_cached_shares(std::unique_ptr<CostModel> costs,
                                              const Topology& topology, CachedShares shares) {
  if (shares.empty()) return costs;
  return std::make_unique<SpillingCostModel>(std::move(costs), topology, std::move(shares));
}

}  // namespace shardwright::planning
