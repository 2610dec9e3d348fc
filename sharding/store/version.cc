#include "shardwright/sharding/store/version.h"

#include "shardwright/core/error.h"
#include "shardwright/core/plan_check.h"

namespace shardwright {
namespace {

void require_room_for_both(const Model& model, const Version& old, const Version& next) {
  const std::vector<Footprint> held =
      rank_footprints(old.weights->model(), old.topology, old.placement);
  const std::vector<Footprint> added = rank_footprints(model, next.topology, next.placement);
  for (int rank = 0; rank < next.topology.world_size; ++rank) {
    const int64_t capacity = next.topology.capacity_bytes(rank);
    if (saturating_add(held[rank].total_bytes(), added[rank].table_bytes) <= capacity) continue;
    fail(ErrorKind::kUnavailable,
         "a reload holds both versions at once, but rank {} has room for {}: {} is serving, and "
         "the new shards need {}; plan for half of the memory, or use update_rows",
         rank, format_bytes(capacity), format_bytes(held[rank].total_bytes()),
         format_bytes(added[rank].table_bytes));
  }
}

}  // namespace

Version place_version(LoadInputs& inputs) {
  inputs.model = complete_model(std::move(inputs.model));
  const int planned_ranks = inputs.plan.world_size;
  if (inputs.serving != nullptr && planned_ranks != 0 &&
      planned_ranks != inputs.serving->topology.world_size) {
    refuse("the new plan is for {}, but the model is on {}; a reload cannot change that",
           counted(planned_ranks, "rank"), inputs.serving->topology.world_size);
  }
  Version version{topology_for_plan(inputs.topology, inputs.plan)};
  version.placement = place_plan(inputs.model, version.topology, inputs.plan);
  if (inputs.serving != nullptr) require_room_for_both(inputs.model, *inputs.serving, version);
  return version;
}

Version load_version(LoadInputs inputs, const RuntimeOptions& options) {
  Version version = place_version(inputs);
  version.weights = std::make_shared<const ResidentWeights>(
      std::move(inputs.model), version.topology, version.placement, inputs.source,
      ResidentWeights::LoadOptions{*options.executor, options.load_progress}, options.gpu);
  return version;
}

}  // namespace shardwright
