#include "shardwright/sharding/selection.h"

#include <utility>

#include "shardwright/sharding/collective/collective_client.h"

namespace shardwright {

Binding::Binding(const Version& version, const std::shared_ptr<const OutputLayout>& layout,
                 const RuntimeOptions& options, Group* group)
    : schedule(make_schedule(version.weights, *layout)) {
  schedule.layout = layout;  // One for all versions, instead of a copy.
  if (version.weights->gpus() != nullptr) {
    on_gpus.emplace(schedule, version.topology, options, group);
  } else if (group != nullptr) {
    routes = make_routes(schedule, group->route_options());
  }
}

Selection::Selection(LiveWeights& live, const OutputSpec& spec, const RuntimeOptions& options,
                     Group* group)
    : live_(live),
      options_(options),
      group_(group),
      layout_(std::make_shared<const OutputLayout>(
          lay_out_outputs(live.model(), spec, live.topology().output_dtype))) {}

Selection::Loan Selection::lend() {
  const std::lock_guard lock(mutex_);
  if (idle_) return {std::exchange(idle_, std::move(idle_->next)).release(), {this}};
  if (!binding_) binding_ = std::make_shared<Binding>(*live_.current(), layout_, options_, group_);
  return {new Workspace(binding_, live_.registry()), {this}};
}

void Selection::put_back(Workspace* workspace) {
  std::unique_ptr<Workspace> returned(workspace);
  const std::lock_guard lock(mutex_);
  if (returned->binding != binding_) return;
  returned->next = std::move(idle_);
  idle_ = std::move(returned);
}

void Selection::drop_version() {
  const std::lock_guard lock(mutex_);
  idle_.reset();
  binding_.reset();
}

}  // namespace shardwright
