#include "shardwright/planner/inference_cost.h"

#include <algorithm>

#include "shardwright/core/footprint.h"
#include "shardwright/planner/cache_model.h"
#include "shardwright/planner/spill_cost.h"

namespace shardwright {
namespace {

constexpr double kMsPerNs = 1e-6;
constexpr double kMsPerUs = 1e-3;

// The profiles in configs/topologies/ hold the same figures, and say where each comes from.
constexpr CostConstants kCpuCosts = {
    .shard_ns = 55,
    .bag_ns = 1,
    .id_ns = 3.5,
    .cache_line_ns = 1.2,
    .value_ns = 0.03,
    .packed_value_ns = 0.01,
    .route_ns = 1,
    .remote_route_ns = 7,
    .write_gb_per_s = 30,
    .miss_ns = 0,
    .miss_line_ns = 0,
    .cache_mb = 0,
    .zipf_exponent = 1.05,
    .intra_host_gb_per_s = 3,
    .inter_host_gb_per_s = 1.25,
    .intra_host_message_us = 1,
    .inter_host_message_us = 300,
    .disk_read_us = 6,
    .host_read_gb_per_s = 20,
    .call_ns = 1300,
    .request_us = 170,
    .shard_call_us = 90,
    .server_gb_per_s = 1,
    .remote_shard_ns = 250,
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
    .disk_read_us = 6,
    .host_read_gb_per_s = 20,
    .call_ns = 0,
    .request_us = 170,
    .shard_call_us = 90,
    .server_gb_per_s = 1,
    .remote_shard_ns = 0,
};

// The topology whose times apply. The bytes are always those of the stated one.
Topology as_priced(Topology topology, RanksInUse ranks) {
  topology.world_size = ranks.count;
  topology.local_world_size =
      ranks.are_shard_servers ? 1 : std::min(topology.local_world_size, ranks.count);
  // One process cannot span hosts. The nearest way of serving has one batch too.
  const bool spans_hosts = topology.serving == Serving::kLocal &&
                           topology.compute_device == DeviceType::kCpu && topology.host_count() > 1;
  if (spans_hosts || ranks.are_shard_servers) topology.serving = Serving::kFrontEnd;
  return topology;
}

class InferenceCostModel : public CostModel {
 public:
  InferenceCostModel(const Topology& topology, const Model& model, RanksInUse ranks)
      : stated_(topology),
        topology_(as_priced(topology, ranks)),
        is_fleet_(ranks.are_shard_servers),
        costs_(effective_costs(topology)),
        batch_size_(model.batch_size),
        cache_(model, topology_, costs_),
        spill_(topology, model.batch_size) {}

  ShardCost shard_cost(const TableConfig& table, ShardingType type,
                       const Block& block) const override {
    if (block.rows == 0) return {};
    return cost_of(table, type, block, Replicas{}, 0);
  }

  ShardCost replica_cost(const TableConfig& table, Replicas replicas, int rank) const override {
    return cost_of(table, ShardingType::kReplicated, whole_block(table), replicas, rank);
  }

  int64_t shared_bytes(const TableConfig& table, const Shard& shard) const override {
    return shard_layout(table, shard, topology_.resident_row_alignment(), shard.storage)
        .total_bytes;
  }

  ShardCost with_storage(ShardCost cost, const TableConfig& table, const Shard& shard,
                         Replicas replicas) const override {
    if (!shard.storage.spills()) return cost;
    cost.compute_ms += spill_.added_ms({&table, shard, load_of(replicas, shard.rank).batches},
                                       spill_.cached_share(table, shard));
    cost.bytes =
        saturating_add(cost.bytes - shared_bytes(table, {static_cast<const Block&>(shard)}),
                       shared_bytes(table, shard));
    return cost;
  }

  // What a shard holds apart from its rows, when no id reaches it.
  int64_t row_shard_overhead_bytes(const TableConfig& table) const override {
    TableConfig idle = table;
    std::ranges::fill(idle.pooling_factors, 0.0);
    const Block block{.rows = 1, .columns = table.embedding_dim};
    const ShardLayout layout = shard_layout(idle, block, topology_.resident_row_alignment());
    return saturating_add(
        layout.total_bytes - layout.remapping_offset,
        shard_buffer_bytes(idle, ShardingType::kRowWise, block, stated_, batch_size_));
  }

  RankCost rank_cost(int rank) const override {
    const int world = topology_.world_size;
    const int host_size = topology_.local_world_size;
    if (is_fleet_) return {*costs_.shard_call_us * kMsPerUs, kMsPerNs / *costs_.server_gb_per_s};
    if (world == 1 || rank >= world || ranks_share_threads()) return {};
    const double near_ms = kMsPerNs / *costs_.intra_host_gb_per_s;
    const double far_ms = kMsPerNs / *costs_.inter_host_gb_per_s;
    const double messages_ms = (header_exchanges() + data_exchanges()) * message_ms();
    // The caller may be on any other GPU.
    if (serves(Serving::kLocal)) return {messages_ms, world > host_size ? far_ms : near_ms};
    if (serves(Serving::kFrontEnd)) {
      if (rank == 0) return {messages_ms, 0};
      return {messages_ms, topology_.host_of(rank) == 0 ? near_ms : far_ms};
    }
    // The mean over the other ranks.
    const int on_host = std::min(host_size, world - topology_.host_of(rank) * host_size);
    return {messages_ms, ((on_host - 1) * near_ms + (world - on_host) * far_ms) / (world - 1)};
  }

  bool ranks_share_threads() const override {
    return serves(Serving::kLocal) && topology_.compute_device == DeviceType::kCpu;
  }

  double predicted_ms(std::span<const ShardCost> ranks) const override {
    if (is_fleet_) return 0;
    // One caller sends every request and takes every response. Many callers share that work.
    const bool has_one_caller = serves(Serving::kLocal) || serves(Serving::kFrontEnd);
    const auto add = [](double& phase_ms, double rank_ms, bool take_turns) {
      phase_ms = take_turns ? phase_ms + rank_ms : std::max(phase_ms, rank_ms);
    };
    double requests_ms = 0;
    double lookups_ms = 0;
    double responses_ms = 0;
    for (int rank = 0; rank < topology_.world_size; ++rank) {
      const ShardCost& own = ranks[rank];
      const double ms_per_byte = rank_cost(rank).ms_per_traffic_byte;
      add(requests_ms, own.request_bytes * ms_per_byte, has_one_caller);
      add(lookups_ms, own.compute_ms, ranks_share_threads());
      add(responses_ms, (own.traffic_bytes - own.request_bytes) * ms_per_byte, has_one_caller);
    }
    const double call_ms = *costs_.call_ns * kMsPerNs + lookups_ms;
    if (topology_.world_size == 1 || ranks_share_threads()) return call_ms;
    const bool has_traffic =
        std::ranges::max(ranks, {}, &ShardCost::traffic_bytes).traffic_bytes > 0;
    return call_ms + requests_ms + responses_ms +
           (header_exchanges() + (has_traffic ? data_exchanges() : 0)) * message_ms();
  }

 private:
  bool serves(Serving serving) const { return topology_.serving == serving; }

  // One process needs no header, and a shared batch sends no ids.
  int header_exchanges() const { return serves(Serving::kLocal) ? 0 : 1; }
  int data_exchanges() const { return serves(Serving::kSameBatch) ? 1 : 2; }
  double message_ms() const {
    return kMsPerUs * (topology_.host_count() > 1 ? *costs_.inter_host_message_us
                                                  : *costs_.intra_host_message_us);
  }

  ShardLoad load_of(Replicas replicas, int rank) const {
    if (is_fleet_) replicas.on_rank_0 = false;
    return shard_load(topology_, replicas, rank);
  }

  double fixed_ms(const TableConfig& table, const ShardLoad& load) const {
    const double callers = serves(Serving::kLocal) ? 0 : load.remote_callers;
    return kMsPerNs * (*costs_.shard_ns + callers * *costs_.remote_shard_ns) *
           static_cast<double>(table.feature_names.size());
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

  // An id map costs as much as the lookup of a row of one cache line.
  double map_ns(const TableConfig& table, double miss_share) const {
    if (!table.id_map) return 0;
    if (table.id_map->kind == IdMapKind::kModulo) return *costs_.id_ns;
    return *costs_.id_ns + *costs_.cache_line_ns +
           miss_share * (*costs_.miss_ns + *costs_.miss_line_ns);
  }

  // For each id of a table that is cut by rows, as paid by a shard with this share of them.
  double route_ns(const ShardRouting& routing, double share) const {
    if (ranks_share_threads()) return share * *costs_.route_ns;
    // Here the shard's rank picks its own ids out of all of them.
    if (serves(Serving::kSameBatch) || !routing.is_bucketized) return *costs_.route_ns;
    return share * (*costs_.route_ns + (serves(Serving::kLocal) ? 0 : *costs_.remote_route_ns));
  }

  double write_ns(double rows, double bytes) const {
    return rows * *costs_.bag_ns + bytes / *costs_.write_gb_per_s +
           cache_.write_miss_share() * bytes / kCacheLineBytes * *costs_.miss_line_ns;
  }

  // With ids spread evenly over the table's rows.
  ShardCost cost_of(const TableConfig& table, ShardingType type, const Block& block,
                    Replicas replicas, int rank) const {
    const ShardLoad load = load_of(replicas, rank);
    // In one process, replicas take their shares of a batch through the same cache.
    const double misses = cache_.read_miss_share(table, std::max(load.batches, 1.0));
    const double row_ns = id_ns(table, block.columns, misses);
    const double share = static_cast<double>(block.rows) / static_cast<double>(table.rows());
    double batch_ns = 0;
    double traffic_bytes = 0;
    double request_bytes = 0;
    for (size_t f = 0; f < table.feature_names.size(); ++f) {
      const ShardRouting routing = expected_routing(table, f, block, topology_);
      const auto bags = static_cast<double>(table.bags_per_batch(f, batch_size_));
      const double ids = bags * table.pooling_factors[f];
      batch_ns += share * ids * row_ns;
      // Each row shard maps all the ids, unless one thread reads them as one.
      batch_ns += (ranks_share_threads() ? share : 1) * ids * map_ns(table, misses);
      if (block.rows < table.rows()) batch_ns += ids * route_ns(routing, share);
      const double rows_of_bag = share * (routing.is_sequence() ? table.pooling_factors[f] : 1);
      const auto write_bags_ns = [&](double count) {
        const auto row_bytes =
            static_cast<double>(block.columns * element_bytes(topology_.output_dtype));
        return write_ns(count * rows_of_bag, count * rows_of_bag * row_bytes);
      };
      // A sample that shares another's bag reads its result, and writes a copy.
      if (topology_.compute_device == DeviceType::kCpu)
        batch_ns += 2 * write_bags_ns(std::max(static_cast<double>(batch_size_) - bags, 0.0));
      if (ranks_share_threads()) {
        batch_ns += write_bags_ns(bags);  // The shards write the output itself.
        continue;
      }
      const double copies = replicas.count;
      const ExpectedMessage message =
          expected_message(routing, topology_.serving, bags / copies, ids / copies, share);
      batch_ns += copies * write_ns(message.response_rows, message.response_bytes);
      // Stored rows move the pooling to the caller, and change only the traffic.
      const bool sends_stored_rows = topology_.compute_device == DeviceType::kCpu && !is_fleet_ &&
                                     bags >= static_cast<double>(batch_size_) &&
                                     routing.suits_stored_rows(bags, ids);
      const ExpectedMessage sent =
          sends_stored_rows ? expected_message(routing.as_stored_rows(), topology_.serving,
                                               bags / copies, ids / copies, share)
                            : message;
      traffic_bytes += load.remote_callers * (sent.request_bytes + sent.response_bytes);
      request_bytes += load.remote_callers * sent.request_bytes;
    }
    return {
        load.batches > 0 ? fixed_ms(table, load) + load.batches * batch_ns * kMsPerNs : 0,
        traffic_bytes,
        shard_footprint(table, type, {block}, stated_, batch_size_, replicas.count).total_bytes(),
        request_bytes};
  }

  Topology stated_;
  Topology topology_;
  bool is_fleet_;
  CostConstants costs_;
  int64_t batch_size_;
  CacheModel cache_;
  SpillCosts spill_;
};

}  // namespace

CostConstants effective_costs(const Topology& topology) {
  CostConstants costs = topology.compute_device == DeviceType::kCuda ? kA100Costs : kCpuCosts;
  for (const CostField& field : kCostFields) {
    if (topology.costs.*field.member) costs.*field.member = topology.costs.*field.member;
  }
  return costs;
}

std::unique_ptr<CostModel> make_inference_cost_model(const Topology& topology, const Model& model,
                                                     RanksInUse ranks) {
  return std::make_unique<InferenceCostModel>(topology, model, ranks);
}

}  // namespace shardwright
