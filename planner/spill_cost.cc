#include "shardwright/planner/spill_cost.h"

#include <algorithm>

#include "shardwright/core/cache_layout.h"
#include "shardwright/planner/inference_cost.h"
#include "shardwright/planner/skew.h"

namespace shardwright {

SpillCosts::SpillCosts(const Topology& topology, int64_t batch_size)
    : costs_(effective_costs(topology)),
      batch_size_(batch_size),
      row_alignment_(topology.resident_row_alignment()),
      on_gpu_(topology.compute_device == DeviceType::kCuda) {}

double SpillCosts::ids(const ShardTraffic& shard) const {
  const TableConfig& table = *shard.table;
  return shard.batches * table.ids_per_batch(batch_size_) * static_cast<double>(shard.block.rows) /
         static_cast<double>(table.rows());
}

double SpillCosts::cached_share(const TableConfig& table, const Shard& shard) const {
  const CacheSizes sizes(table, shard, row_alignment_, shard.storage.spill);
  return static_cast<double>(sizes.layout(shard.storage.cache_bytes).slots) /
         static_cast<double>(shard.rows);
}

double SpillCosts::hit_rate(const TableConfig& table, double cached_share) const {
  return expected_hit_rate(cached_share, static_cast<double>(table.rows()),
                           table.zipf_exponent.value_or(*costs_.zipf_exponent));
}

// Each id is looked up in the cache's index first. PCIe carries sectors of 32 bytes.
double SpillCosts::added_ms(const ShardTraffic& shard, double cached_share) const {
  constexpr int64_t kSectorBytes = 32;
  const int64_t bytes = round_up(row_bytes(shard.table->type(), shard.block.columns), kSectorBytes);
  const double miss_ns = on_gpu_ ? static_cast<double>(bytes) / *costs_.host_read_gb_per_s
                                 : 1e3 * *costs_.disk_read_us;
  return 1e-6 * ids(shard) * (*costs_.id_ns + (1 - hit_rate(*shard.table, cached_share)) * miss_ns);
}

}  // namespace shardwright
