#include "shardwright/planner/torchrec_cost.h"

#include <algorithm>
#include <cmath>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr double bytes_per_ms(double gib_per_s) { return gib_per_s * 0x1p30 / 1000; }

double narrowness_penalty(int64_t columns) {
  if (columns >= 128) return 1;
  return columns >= 64 ? 1.15 : 1.75;
}

class TorchRecCostModel : public CostModel {
 public:
  TorchRecCostModel(const Topology& topology, int64_t batch_size)
      : world_size_(topology.world_size),
        batch_size_(batch_size),
        memory_bytes_per_ms_(bytes_per_ms(topology.compute_device == DeviceType::kCuda ? 897 : 51)),
        link_bytes_per_ms_(
            bytes_per_ms(topology.world_size <= topology.local_world_size ? 600 : 12.5)) {}

  ShardCost shard_cost(const TableConfig& table, ShardingType type,
                       const Block& block) const override {
    double ids = 0;
    double output_rows = 0;
    for (size_t f = 0; f < table.feature_names.size(); ++f) {
      const auto bags = static_cast<double>(table.bags_per_batch(f, batch_size_));
      const double factor = table.pooling_factors[f];
      ids += factor * bags;
      output_rows += (table.pooling == Pooling::kNone ? factor : std::min(factor, 1.0)) * bags;
    }
    const auto columns = static_cast<double>(block.columns);
    const double id_copies = table.is_weighted ? 2 : 1;
    const double output_bytes = output_rows * world_size_ * columns;
    double moved_bytes = id_copies * std::ceil(8 * ids) + ids * columns + output_bytes;
    if (type != ShardingType::kRowWise) {
      moved_bytes = (id_copies * std::ceil(8 * ids * world_size_) +
                     ids * world_size_ * std::max(columns, 32.0) + output_bytes) *
                    narrowness_penalty(block.columns);
    }
    return {moved_bytes / memory_bytes_per_ms_, output_bytes, stored_bytes(table, block)};
  }

  ShardCost replica_cost(const TableConfig& table, Replicas, int) const override {
    refuse(
        "table {} is data_parallel, which TorchRec cannot do for a quantized table; score it with "
        "the cost model 'inference'",
        in_quotes(table.name));
  }

  int64_t row_shard_overhead_bytes(const TableConfig&) const override { return 0; }
  RankCost rank_cost(int) const override { return {0, 1 / link_bytes_per_ms_}; }
  bool ranks_share_threads() const override { return false; }

 private:
  // The shard's share of the whole table's bytes, rounded up. The row count cancels.
  static int64_t stored_bytes(const TableConfig& table, const Block& block) {
    const int64_t row_bits = table.embedding_dim * bits_per_value(table.type()) + 32;
    const __int128 numerator = static_cast<__int128>(block.rows) * block.columns * row_bits;
    const int64_t denominator = 8 * table.embedding_dim;
    return static_cast<int64_t>((numerator + denominator - 1) / denominator);
  }

  double world_size_;
  int64_t batch_size_;
  double memory_bytes_per_ms_;
  double link_bytes_per_ms_;
};

}  // namespace

std::unique_ptr<CostModel> make_torchrec_cost_model(const Topology& topology, int64_t batch_size) {
  return std::make_unique<TorchRecCostModel>(topology, batch_size);
}

}  // namespace shardwright
