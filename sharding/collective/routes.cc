#include "shardwright/sharding/collective/routes.h"

#include <algorithm>
#include <map>
#include <unordered_set>
#include <utility>

namespace shardwright {
namespace {

// Those of a table's stripes that must be asked for.
std::vector<size_t> stripes_to_ask(const ResidentTable& table, const RouteOptions& options) {
  const std::vector<ColumnBlock>& stripes = table.stripes;
  const auto held = [&](const ColumnBlock& stripe) { return stripe.is_local(); };
  const bool replicated = stripes.size() > 1 && stripes[1].column_offset == 0;
  if (options.world_size == 1) return {};
  if (replicated && options.same_batch) {
    return std::ssize(stripes) == options.world_size ? std::vector<size_t>{}
                                                     : std::vector<size_t>{0};
  }
  if (replicated) {
    if (std::ranges::any_of(stripes, held)) return {};
    return {options.rank % stripes.size()};
  }
  std::vector<size_t> asked;
  for (size_t s = 0; s < stripes.size(); ++s) {
    if (options.same_batch || !held(stripes[s])) asked.push_back(s);
  }
  return asked;
}

std::vector<int> ranks_holding(const ColumnBlock& stripe) {
  std::vector<int> ranks = stripe.ranks;
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

Ask make_ask(const Schedule& schedule, const Demand& demand, size_t stripe_index,
             const RouteOptions& options) {
  const ModelOutput& output = schedule.layout->outputs[demand.output];
  const ResidentTable& table = *demand.table;
  const ColumnBlock& stripe = table.stripes[stripe_index];
  Ask ask{.table = output.table,
          .stripe_index = stripe_index,
          .table_feature = output.feature,
          .stripe = &stripe,
          .feature = demand.feature,
          .pooling = table.table.config->pooling};
  const bool spread = ranks_holding(stripe).size() > 1;
  // Only a rank that holds a shard of a pruned table has its map, and can tell who owns an id.
  ask.is_routed = spread && !options.same_batch &&
                  (!table.has_remapping || stripe.resident.remapping.has_value());
  ask.is_partial = spread && !(ask.is_routed && ask.is_sequence());
  if (demand.longest_bag != kUnlimited) {
    ask.weighting = ask.is_routed ? Weighting::kPositions : Weighting::kByPosition;
  } else if (demand.needs_weights) {
    ask.weighting = Weighting::kBatch;
  }
  ask.answer_type = ask.is_partial ? ScalarType::kFloat32 : schedule.layout->dtype;
  // An all-reduce would round at each of its steps.
  if (ask.answer_type == ScalarType::kFloat32 && !(ask.is_partial && options.same_batch)) {
    ask.answer_type = options.wire_dtype.value_or(ScalarType::kFloat32);
  }
  ask.answer_row_bytes = stripe.resident.columns * element_bytes(ask.answer_type);
  return ask;
}

void add_legs(Routes& routes) {
  std::map<std::pair<int, size_t>, size_t> whole_streams;  // By rank and feature.
  for (Ask& ask : routes.asks) {
    const std::vector<int> ranks = ranks_holding(*ask.stripe);
    ask.first_leg = routes.legs.size();
    ask.legs = ranks.size();
    for (const int rank : ask.stripe->ranks) {
      ask.segment_legs.push_back(
          static_cast<int32_t>(std::ranges::lower_bound(ranks, rank) - ranks.begin()));
    }
    for (const int rank : ranks) {
      size_t stream = routes.streams.size();
      if (!ask.is_routed)
        stream = whole_streams.try_emplace({rank, ask.feature}, stream).first->second;
      if (stream == routes.streams.size())
        routes.streams.push_back({rank, ask.feature, ask.is_routed});
      routes.streams[stream].has_weights |=
          ask.weighting == Weighting::kBatch || ask.weighting == Weighting::kPositions;
      routes.legs.push_back({rank, stream});
    }
  }
}

}  // namespace

Routes make_routes(Schedule& schedule, const RouteOptions& options) {
  const OutputLayout& layout = *schedule.layout;
  const int64_t value_bytes = element_bytes(layout.dtype);
  std::vector<std::vector<Destination>> destinations(layout.outputs.size());
  for (size_t m = 0; m < layout.matrices.size(); ++m) {
    for (const OutputSlot& slot : layout.matrices[m].slots) {
      destinations[slot.output].push_back({m, slot.column * value_bytes});
    }
  }

  Routes routes{&schedule, options};
  std::unordered_set<const ColumnBlock*> answered_elsewhere;
  for (const Demand& demand : schedule.demands) {
    for (const size_t index : stripes_to_ask(*demand.table, options)) {
      Ask& ask = routes.asks.emplace_back(make_ask(schedule, demand, index, options));
      ask.destinations = destinations[demand.output];
      for (Destination& to : ask.destinations) {
        to.offset_bytes += ask.stripe->column_offset * value_bytes;
      }
      if (!options.same_batch) continue;
      for (const ColumnBlock& stripe : demand.table->stripes) answered_elsewhere.insert(&stripe);
    }
  }
  std::erase_if(schedule.lookups,
                [&](const Lookup& lookup) { return answered_elsewhere.contains(lookup.stripe); });
  std::ranges::stable_partition(routes.asks, [](const Ask& ask) { return !ask.is_partial; });
  add_legs(routes);
  return routes;
}

}  // namespace shardwright
