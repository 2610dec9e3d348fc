#include "shardwright/server/capacity/query_work.h"

#include "shardwright/planner/cost_model.h"
#include "shardwright/planner/inference_cost.h"

namespace shardwright::server {
namespace {

// Between the client and the server. Ids and lengths travel as int64.
double client_bytes(const Model& model, const Topology& topology, const DenseCost& dense) {
  double request = dense.input_bytes;
  double looked_up = 0;
  for (const TableRef ref : list_tables(model)) {
    const TableConfig& table = *ref.config;
    for (size_t f = 0; f < table.feature_names.size(); ++f) {
      const auto bags = static_cast<double>(table.bags_per_batch(f, model.batch_size));
      const double factor = table.pooling_factors[f];
      request += bags * (8 + factor * (table.is_weighted ? 12 : 8));
      looked_up += (table.pooling == Pooling::kNone ? factor : 1) *
                   static_cast<double>(model.batch_size) *
                   static_cast<double>(table.embedding_dim * element_bytes(topology.output_dtype));
    }
  }
  // Dense layers whose outputs are not known are taken to give a score for each sample.
  const double scores =
      dense.output_bytes > 0 ? dense.output_bytes : 4 * static_cast<double>(model.batch_size);
  return request + (dense.ms > 0 ? scores : looked_up);
}

}  // namespace

QueryWork query_work(const Model& model, const Topology& topology, const Placement& placement,
                     const DenseCost& dense) {
  const CostConstants constants = effective_costs(topology);
  QueryWork work{.protocol_ms = *constants.request_us / 1e3 + client_bytes(model, topology, dense) /
                                                                  *constants.server_gb_per_s / 1e6,
                 .dense_ms = dense.ms,
                 .is_on_gpu = topology.compute_device == DeviceType::kCuda};
  if (topology.world_size == 1) {
    work.lookup_ms = score_placement(CostModelKind::kInference, topology, model, placement)
                         .estimate.predicted_ms;
    return work;
  }
  const auto costs = make_cost_model(CostModelKind::kFleet, topology, model);
  const auto [call_ms, ms_per_byte] = costs->rank_cost(0);
  work.ranks = topology.world_size;
  work.network_ms = *constants.inter_host_message_us / 1e3;
  for (const ShardCost& rank : rank_costs(*costs, model, topology.world_size, placement)) {
    if (rank.bytes == 0) continue;
    const double own_call_ms = call_ms + rank.traffic_bytes * ms_per_byte;
    work.protocol_ms += own_call_ms;
    if (rank.compute_ms + own_call_ms <= work.shard_ms()) continue;
    work.lookup_ms = rank.compute_ms;
    work.shard_call_ms = own_call_ms;
  }
  return work;
}

}  // namespace shardwright::server
