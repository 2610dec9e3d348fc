#include "sharding/selection.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "shardwright/comm/communicator.h"
#include "shardwright/sharding/cpu/cpu_runner.h"
#include "shardwright/sharding/cuda/gpu_runner.h"

namespace shardwright {

Selection::Selection(const Context& context, const OutputSpec& spec)
    : context_(context),
      layout_(std::make_shared<const OutputLayout>(
          lay_out_outputs(context.live.model(), spec, context.live.topology().output_dtype))),
      output_pool_(std::make_shared<OutputPool>(
          layout_->matrices.size() * std::min(context.live.topology().max_in_flight, 64))) {}

std::shared_ptr<const Binding> Selection::bind() const {
  auto binding = std::make_shared<Binding>(context_.live.current());
  const Version& version = *binding->version;
  const auto add_plan = [&](const Caller& caller) {
    binding->plans.emplace_back(version.weights->map(), layout_, caller);
  };
  if (const GroupOptions& group = context_.options.group; group.communicator) {
    add_plan({group.communicator->rank(), version.topology.serving == Serving::kSameBatch,
              group.wire_dtype});
  } else if (version.weights->gpus() != nullptr) {
    for (int rank = 0; rank < version.topology.world_size; ++rank) add_plan({rank});
  } else {
    add_plan({});
  }
  return binding;
}

std::unique_ptr<Runner> Selection::make_runner() const {
  const auto& [live, options, registry, group] = context_;
  const Version& version = *binding_->version;
  if (version.weights->gpus() != nullptr) {
    return std::make_unique<GpuRunner>(binding_->plans, version, options, group, registry);
  }
  return std::make_unique<CpuRunner>(
      binding_->plans.front(),
      CpuRunner::Context{version.weights.get(), options, group, *output_pool_}, registry);
}

Selection::Loan Selection::lend() {
  const std::lock_guard lock(mutex_);
  if (idle_) return {std::exchange(idle_, std::move(idle_->next)).release(), {this}};
  if (!binding_) binding_ = bind();
  return {new Workspace{binding_, make_runner()}, {this}};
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
