#include "shardwright/sharding/store/version.h"

#include "shardwright/core/error.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/sharding/store/reload_room.h"

namespace shardwright {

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
  if (inputs.serving == nullptr) return version;
  if (const auto lack = find_lack_of_room(inputs.model, version, *inputs.serving))
    fail(ErrorKind::kUnavailable, "{}", *lack);
  make_room(inputs.model, version, *inputs.serving);
  return version;
}

Version load_version(LoadInputs inputs, const RuntimeOptions& options) {
  Version version = place_version(inputs);
  version.weights = std::make_shared<const ResidentWeights>(
      std::move(inputs.model), version.topology, version.placement, inputs.source,
      ResidentWeights::LoadOptions{*options.executor, options.load_progress},
      StoreOptions{options.gpu, options.files, version.withheld_shares});
  if (inputs.serving != nullptr) grow_caches_after(*inputs.serving, version);
  return version;
}

}  // namespace shardwright
