// One choice of outputs, and what it takes to look them up in the version that is serving.

#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "shardwright/core/fork.h"
#include "shardwright/sharding/collective/routes.h"
#include "shardwright/sharding/cpu/local_lookups.h"
#include "shardwright/sharding/cuda/gpu_runner.h"
#include "shardwright/sharding/store/live_weights.h"

namespace shardwright {

// What follows from a layout and a version. It never changes, and keeps the weights alive.
struct Binding {
  Binding(const Version& version, const std::shared_ptr<const OutputLayout>& layout,
          const RuntimeOptions& options, Group* group);

  Schedule schedule;
  Routes routes;
  std::optional<GpuRunner> on_gpus;  // If set, it takes every call.
};

// What one call works with. Its size follows the number of tables, not the batch.
struct Workspace {
  Workspace(std::shared_ptr<const Binding> to, StatsRegistry& registry)
      : binding(std::move(to)),
        batch(binding->schedule),
        runner(binding->schedule),
        counters(registry, binding->schedule) {}

  const std::shared_ptr<const Binding> binding;
  BoundBatch batch;
  LocalLookups runner;
  RequestCounters counters;
  std::vector<MutableTensorView> matrices;
  std::unique_ptr<Workspace> next;  // While idle.
};

// Any thread may call. Its arguments must outlive it.
class Selection final : public VersionUser {
 public:
  // `group` is null if this process holds every rank.
  Selection(LiveWeights& live, const OutputSpec& spec, const RuntimeOptions& options, Group* group);

  const std::shared_ptr<const OutputLayout>& layout() const { return layout_; }

  struct Return {
    Selection* selection;
    void operator()(Workspace* workspace) const { selection->put_back(workspace); }
  };
  using Loan = std::unique_ptr<Workspace, Return>;

  // For the current version. The first call after a reload works out the new binding.
  Loan lend();

  void drop_version() override;

 private:
  void put_back(Workspace* workspace);

  LiveWeights& live_;
  const RuntimeOptions& options_;
  Group* const group_;
  const std::shared_ptr<const OutputLayout> layout_;

  ForkSafeMutex mutex_;  // Guards the rest.
  std::shared_ptr<const Binding> binding_;
  std::unique_ptr<Workspace> idle_;
};

}  // namespace shardwright
