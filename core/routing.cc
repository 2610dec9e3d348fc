#include "shardwright/core/routing.h"

#include "shardwright/core/id_index.h"

namespace shardwright {

IdSpace id_space_of(const TableConfig& table, bool has_remapping) {
  if (table.id_map) return raw_id_space(table);
  return {!has_remapping, has_remapping ? table.num_embeddings : table.rows()};
}

bool takes_batch_weights(const TableConfig& table, ModuleKind module) {
  return table.is_weighted && module == ModuleKind::kPooled;
}

ResponseTypes response_types(ScalarType output_type, std::optional<ScalarType> wire_type,
                             bool same_batch) {
  const ScalarType for_fp32 = wire_type.value_or(ScalarType::kFloat32);
  return {output_type == ScalarType::kFloat32 ? for_fp32 : output_type,
          same_batch ? ScalarType::kFloat32 : for_fp32};
}

ShardRouting route_shard(const ShardUse& use, ResponseTypes types) {
  ShardRouting routing{
      .pooling = use.table.pooling,
      .has_weights = use.takes_batch_weights,
      .id_type = use.ids.last_id() < INT32_MAX ? ScalarType::kInt32 : ScalarType::kInt64,
      .response_type = types.rows,
      .columns = use.columns};
  if (use.has_all_rows) {
    if (routing.has_weights || use.table.position_weight_count(use.feature) > 0) return routing;
    // It goes by the whole row, so that a table's column shards all answer in the same form.
    const int64_t dim = use.table.embedding_dim;
    routing.stored_row_bytes = round_up(row_bytes(use.table.type(), use.columns), 4);
    routing.most_stored_rows = static_cast<double>(dim * element_bytes(types.rows)) /
                               static_cast<double>(2 * row_bytes(use.table.type(), dim));
    return routing;
  }

  // Id maps and position weights lie with the shards, which then need each bag as it stands.
  routing.is_bucketized = use.ids.ids_are_rows && use.table.position_weight_count(use.feature) == 0;
  if (routing.is_bucketized && routing.is_sequence()) {
    routing.combine = Combine::kScatter;
    return routing;
  }
  routing.combine = Combine::kSum;
  routing.response_type = types.partial_sums;
  if (routing.pooling == Pooling::kMean) routing.pooling = Pooling::kSum;
  return routing;
}

ShardLoad shard_load(const Topology& topology, Replicas replicas, int rank) {
  const double world = topology.world_size;
  const double count = replicas.count;
  switch (topology.serving) {
    case Serving::kLocal:
      return {1 / count, topology.compute_device == DeviceType::kCpu || count == world ? 0.0 : 1.0};
    case Serving::kPerRank:
      return {world / count, world - count};
    case Serving::kFrontEnd:
      if (replicas.on_rank_0) return {rank == 0 ? 1.0 : 0.0, 0};
      return {1 / count, 1};
    case Serving::kSameBatch:
      break;
  }
  // Unless every rank has a copy, the copies split the batch and every rank gathers the responses.
  if (replicas.count == topology.world_size) return {1, 0};
  return {1 / count, world - 1};
}

ShardRouting expected_routing(const TableConfig& table, size_t feature, const Block& block,
                              const Topology& topology) {
  const ModuleKind module =
      table.max_feature_lengths.empty() ? ModuleKind::kPooled : ModuleKind::kPositionWeighted;
  return route_shard(
      {table, feature, id_space_of(table, table.num_embeddings_post_pruning.has_value()),
       takes_batch_weights(table, module), block.columns, block.rows == table.rows()},
      response_types(topology.output_dtype, std::nullopt, topology.serving == Serving::kSameBatch));
}

ExpectedMessage expected_message(const ShardRouting& routing, Serving serving, double bags,
                                 double ids, double row_share) {
  if (routing.is_bucketized) ids *= row_share;
  const double rows = routing.is_sequence() ? ids : bags;
  ExpectedMessage message{
      .response_rows = rows,
      .response_bytes = rows * static_cast<double>(routing.response_row_bytes())};
  if (serving == Serving::kSameBatch) return message;

  // Two ids need no padding.
  const auto fixed_bytes = static_cast<double>(routing.request_bytes(0, 0));
  const double bag_bytes = static_cast<double>(routing.request_bytes(1, 0)) - fixed_bytes;
  const double id_bytes = (static_cast<double>(routing.request_bytes(0, 2)) - fixed_bytes) / 2;
  message.request_bytes = (serving == Serving::kLocal ? 0 : double{kShardLookupBytes}) +
                          fixed_bytes + bags * bag_bytes + ids * id_bytes;
  return message;
}

}  // namespace shardwright
