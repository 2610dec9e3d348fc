#include "shardwright/planner/inference_cost.h"

#include <algorithm>

#include "shardwright/core/footprint.h"
#include "shardwright/planner/cache_model.h"

namespace shardwright {
namespace {

constexpr double kIdBytes = 8;
constexpr double kMsPerNs = 1e-6;
constexpr double kMsPerUs = 1e-3;

// The profiles in configs/topologies/ hold the same figures, and say where each comes from.
constexpr CostConstants kCpuCosts = {
    .shard_ns = 100,
    .bag_ns = 0,
    .id_ns = 4,
    .cache_line_ns = 3,
    .value_ns = 0.04,
    .packed_value_ns = 0,
    .route_ns = 2,
    .remote_route_ns = 0,
    .write_gb_per_s = 10,
    .miss_ns = 0,
    .miss_line_ns = 0,
    .cache_mb = 0,
    .zipf_exponent = 1.05,
    .intra_host_gb_per_s = 2.5,
    .inter_host_gb_per_s = 1.25,
    .intra_host_message_us = 200,
    .inter_host_message_us = 300,
};
constexpr CostConstants kA100Costs = {
    .shard_ns = 50,
    .bag_ns = 0,
    .id_ns = 0.05,
    .cache_line_ns = 0.0314,
    .value_ns = 0.0003,
    .packed_value_ns = 0,
    .route_ns = 0.05,
    .remote_route_ns = 0,
    .write_gb_per_s = 2039,
    .miss_ns = 0,
    .miss_line_ns = 0,
    .cache_mb = 0,
    .zipf_exponent = 1.05,
    .intra_host_gb_per_s = 300,
    .inter_host_gb_per_s = 25,
    .intra_host_message_us = 10,
    .inter_host_message_us = 25,
};

// What one batch asks of a whole table.
struct Demand {
  double ids = 0;
  double bags = 0;
  double id_weight_bytes = 0;
  double copied_rows = 0;  // Of the output, for the samples that share a bag with an earlier one.
};

class InferenceCostModel : public CostModel {
 public:
  InferenceCostModel(const Topology& topology, const Model& model)
      : topology_(topology),
        costs_(effective_costs(topology)),
        batch_size_(model.batch_size),
        cache_(model, topology, costs_) {}

  ShardCost shard_cost(const TableConfig& table, ShardingType type,
                       const Block& block) const override {
    if (block.rows == 0) return {};
    const double batches = serves(Serving::kPerRank) ? topology_.world_size : 1;
    ShardCost cost = one_batch(table, block, cache_.read_miss_share(table, batches));
    cost.compute_ms = fixed_ms(table) + batches * cost.compute_ms;
    // Every rank is sent the output of the one shared batch.
    cost.traffic_bytes *= serves(Serving::kSameBatch) ? topology_.world_size : batches;
    cost.bytes = shard_footprint(table, type, block, topology_, batch_size_).total_bytes();
    return cost;
  }

  ShardCost replica_cost(const TableConfig& table, Replicas replicas, int rank) const override {
    const Block whole{.rows = table.rows(), .columns = table.embedding_dim};
    const double count = replicas.count;
    const double ranks_without = topology_.world_size - count;
    double served = 1 / count;  // In batches.
    double sent = served;
    if (serves(Serving::kPerRank) || serves(Serving::kSameBatch)) {
      sent = ranks_without / count;
      served = serves(Serving::kPerRank) ? 1 + sent : 1;
    } else if (serves(Serving::kFrontEnd) && replicas.on_rank_0) {
      served = rank == 0 ? 1 : 0;
      sent = 0;
    }
    // In one process, replicas take their shares of a batch through the same cache.
    const double misses = cache_.read_miss_share(table, std::max(served, 1.0));
    const ShardCost batch = one_batch(table, whole, misses);
    return {served > 0 ? fixed_ms(table) + served * batch.compute_ms : 0,
            sent * batch.traffic_bytes,
            shard_footprint(table, ShardingType::kReplicated, whole, topology_, batch_size_)
                .total_bytes()};
  }

  int64_t shared_bytes(const TableConfig& table, const Block& block) const override {
    return shard_layout(table, block, topology_.resident_row_alignment()).total_bytes;
  }

  // What a shard holds apart from its rows, when no id reaches it.
  int64_t row_shard_overhead_bytes(const TableConfig& table) const override {
    TableConfig idle = table;
    std::ranges::fill(idle.pooling_factors, 0.0);
    const Block block{.rows = 1, .columns = table.embedding_dim};
    const ShardLayout layout = shard_layout(idle, block, topology_.resident_row_alignment());
    return saturating_add(
        layout.total_bytes - layout.remapping_offset,
        shard_buffer_bytes(idle, ShardingType::kRowWise, block, topology_, batch_size_));
  }

  RankCost rank_cost(int rank) const override {
    const int world = topology_.world_size;
    const int host_size = topology_.local_world_size;
    if (world == 1 || ranks_share_threads()) return {};
    const double near_ms = kMsPerNs / *costs_.intra_host_gb_per_s;
    const double far_ms = kMsPerNs / *costs_.inter_host_gb_per_s;
    // A header, ids and outputs; one process needs no header, and a shared batch sends no ids.
    const int exchanges = serves(Serving::kLocal) || serves(Serving::kSameBatch) ? 2 : 3;
    const double messages_ms =
        exchanges * kMsPerUs *
        (world > host_size ? *costs_.inter_host_message_us : *costs_.intra_host_message_us);
    if (serves(Serving::kFrontEnd)) {
      if (rank == 0) return {messages_ms, 0};
      return {messages_ms, topology_.host_of(rank) == 0 ? near_ms : far_ms};
    }
    // The mean over all ranks as the other end, this one included.
    const int on_host = std::min(host_size, world - topology_.host_of(rank) * host_size);
    return {messages_ms, ((on_host - 1) * near_ms + (world - on_host) * far_ms) / world};
  }

  bool ranks_share_threads() const override {
    return serves(Serving::kLocal) && topology_.compute_device == DeviceType::kCpu;
  }

 private:
  bool serves(Serving serving) const { return topology_.serving == serving; }

  double fixed_ms(const TableConfig& table) const {
    return kMsPerNs * *costs_.shard_ns * static_cast<double>(table.feature_names.size());
  }

  Demand demand_on(const TableConfig& table) const {
    Demand demand;
    for (size_t f = 0; f < table.feature_names.size(); ++f) {
      const auto bags = static_cast<double>(table.bags_per_batch(f, batch_size_));
      const double ids = bags * table.pooling_factors[f];
      demand.bags += bags;
      demand.ids += ids;
      demand.copied_rows += std::max(static_cast<double>(batch_size_) - bags, 0.0) *
                            (table.pooling == Pooling::kNone ? table.pooling_factors[f] : 1);
      if (table.is_weighted || table.position_weight_count(f) > 0) {
        demand.id_weight_bytes += ids * sizeof(float);
      }
    }
    return demand;
  }

  double id_ns(const TableConfig& table, int64_t columns, double miss_share) const {
    const double lines =
        cache_lines_per_row(table.type(), columns, topology_.resident_row_alignment()) +
        (table.num_embeddings_post_pruning ? 1 : 0);
    const double value_ns =
        *costs_.value_ns + (bits_per_value(table.type()) < 8 ? *costs_.packed_value_ns : 0);
    return *costs_.id_ns + lines * *costs_.cache_line_ns + static_cast<double>(columns) * value_ns +
           miss_share * (*costs_.miss_ns + lines * *costs_.miss_line_ns);
  }

  // For each id of a table that is cut by rows, as paid by a shard with this share of them.
  double route_ns(double share) const {
    // With a shared batch nobody routes for a shard: it picks its own ids out of all of them.
    if (serves(Serving::kSameBatch)) return *costs_.route_ns;
    return share * (*costs_.route_ns + (serves(Serving::kLocal) ? 0 : *costs_.remote_route_ns));
  }

  // The time and traffic of one batch, with ids spread evenly over the table's rows.
  ShardCost one_batch(const TableConfig& table, const Block& block, double miss_share) const {
    const Demand demand = demand_on(table);
    const bool is_part = block.rows < table.rows();
    const double share = static_cast<double>(block.rows) / static_cast<double>(table.rows());
    const auto columns = static_cast<double>(block.columns);

    double ns = share * demand.ids * id_ns(table, block.columns, miss_share);
    if (is_part) ns += demand.ids * route_ns(share);

    const bool pooled = table.pooling != Pooling::kNone;
    const bool partial_sums = is_part && pooled && !ranks_share_threads();
    // Where ranks do not share threads, the caller makes the copies, whoever holds the shard.
    const double copied_rows = ranks_share_threads() ? demand.copied_rows : 0;
    const double output_rows =
        ((pooled ? demand.bags : demand.ids) + copied_rows) * (partial_sums ? 1 : share);
    const ScalarType output_type = partial_sums ? ScalarType::kFloat32 : topology_.output_dtype;
    const double output_bytes =
        output_rows * columns * static_cast<double>(element_bytes(output_type));
    ns += output_rows * *costs_.bag_ns + output_bytes / *costs_.write_gb_per_s +
          cache_.write_miss_share() * output_bytes / kCacheLineBytes * *costs_.miss_line_ns;

    if (ranks_share_threads()) return {ns * kMsPerNs};
    const double input_bytes =
        share * (demand.ids * kIdBytes + demand.id_weight_bytes) + demand.bags * kIdBytes;
    return {ns * kMsPerNs, output_bytes + (serves(Serving::kSameBatch) ? 0 : input_bytes)};
  }

  Topology topology_;
  CostConstants costs_;
  int64_t batch_size_;
  CacheModel cache_;
};

}  // namespace

CostConstants effective_costs(const Topology& topology) {
  CostConstants costs = topology.compute_device == DeviceType::kCuda ? kA100Costs : kCpuCosts;
  for (const CostField& field : kCostFields) {
    if (topology.costs.*field.member) costs.*field.member = topology.costs.*field.member;
  }
  return costs;
}

std::unique_ptr<CostModel> make_inference_cost_model(const Topology& topology, const Model& model) {
  return std::make_unique<InferenceCostModel>(topology, model);
}

}  // namespace shardwright
