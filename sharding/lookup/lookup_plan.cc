#include "shardwright/sharding/lookup/lookup_plan.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "shardwright/core/digest.h"

namespace shardwright {
namespace {

std::vector<ShardRoute> routes_of(const LookupPlan& plan, const ModelOutput& output,
                                  size_t feature) {
  const ShardMap& map = *plan.map;
  const Caller& caller = plan.caller;
  const TableShards& table = map.tables[output.table];
  const bool is_on_every_rank =
      map.world_size == 1 || (table.is_replicated && std::ssize(table.sets) == map.world_size);
  const bool is_gathered = caller.same_batch && !is_on_every_rank;
  const ResponseTypes types =
      response_types(plan.layout->dtype, caller.wire_dtype, caller.same_batch);

  const auto is_local = [&](const ShardSet& set) {
    return !is_gathered && caller.rank.value_or(set.rank) == set.rank;
  };

  std::vector<ShardRoute> routes;
  for (int32_t s = 0; s < std::ssize(table.sets); ++s) {
    ShardKey key{static_cast<int32_t>(output.table), static_cast<int32_t>(output.feature), s};
    const ShardRouting routing = map.routing(key, types);
    key.response_type = routing.response_type;
    // A CPU bucketizes for all of a table's row shards in one pass, so it sends its own a request.
    const bool reads_batch = routing.combine == Combine::kPlace || map.device != DeviceType::kCpu;
    routes.push_back({.key = key,
                      .table = &table,
                      .feature = feature,
                      .routing = routing,
                      .is_in_place = is_local(table.sets[s]) && reads_batch && !caller.is_remote});
  }
  if (!table.is_replicated) return routes;

  if (std::ranges::any_of(table.sets, is_local)) {
    std::erase_if(routes, [&](const ShardRoute& route) { return !is_local(route.set()); });
  }
  // Each caller starts at another replica, so that batches of one bag are spread too.
  const auto shares = static_cast<int>(routes.size());
  int share = is_gathered ? 0 : caller.rank.value_or(0);
  for (ShardRoute& route : routes) {
    route.share = share++ % shares;
    route.shares = shares;
  }
  return routes;
}

void list_sent_routes(LookupPlan& plan) {
  std::vector<ShardRoute*> sent;
  for (OutputLookup& output : plan.outputs) {
    for (ShardRoute& route : output.routes) {
      if (!route.is_in_place) sent.push_back(&route);
    }
  }
  std::ranges::stable_sort(sent, {}, [](const ShardRoute* route) { return route->set().rank; });
  Digest digest;
  for (ShardRoute* route : sent) {
    route->sent_index = plan.sent.size();
    plan.sent.push_back(route);
    digest.add(std::as_bytes(std::span(&route->key, 1)));
  }
  plan.digest = digest.value();
}

}  // namespace

LookupPlan::LookupPlan(std::shared_ptr<const ShardMap> shard_map,
                       std::shared_ptr<const OutputLayout> output_layout, const Caller& from)
    : map(std::move(shard_map)),
      layout(std::move(output_layout)),
      caller(from),
      matrix_features(layout->matrices.size()) {
  std::unordered_map<std::string_view, size_t> feature_indices;
  std::unordered_map<size_t, size_t> output_indices;
  for (size_t m = 0; m < layout->matrices.size(); ++m) {
    has_sequence |= layout->matrices[m].is_sequence;
    for (const OutputSlot& slot : layout->matrices[m].slots) {
      const ModelOutput& output = layout->outputs[slot.output];
      const TableShards& table = map->tables[output.table];
      const std::string_view name = table.table.config->feature_names[output.feature];
      const size_t feature = feature_indices.try_emplace(name, features.size()).first->second;
      if (feature == features.size()) features.push_back(name);
      matrix_features[m].push_back(feature);

      const size_t index = output_indices.try_emplace(slot.output, outputs.size()).first->second;
      if (index == outputs.size()) {
        const int64_t positions = table.table.config->position_weight_count(output.feature);
        outputs.push_back({slot.output, feature, &table, output.feature,
                           positions == 0 ? kUnlimited : positions,
                           routes_of(*this, output, feature)});
      }
      outputs[index].destinations.push_back({m, slot.column});
    }
  }
  list_sent_routes(*this);
}

}  // namespace shardwright
