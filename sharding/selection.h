// One choice of outputs, and what it takes to look them up in the version that is serving.

#pragma once

#include <deque>
#include <memory>

#include "shardwright/core/fork.h"
#include "shardwright/sharding/cpu/output_pool.h"
#include "shardwright/sharding/lookup/runner.h"
#include "shardwright/sharding/lookup/shard_client.h"
#include "shardwright/sharding/store/live_weights.h"

namespace shardwright {

// What follows from a layout and a version. It never changes, and keeps the weights alive.
struct Binding {
  std::shared_ptr<const Version> version;
  std::deque<LookupPlan> plans;  // One for each rank of this process that can be a caller.
};

// What one call works with.
struct Workspace {
  std::shared_ptr<const Binding> binding;
  std::unique_ptr<Runner> runner;
  std::unique_ptr<Workspace> next;  // While idle.
};

// Any thread may call.
class Selection final : public VersionUser {
 public:
  // All of it must outlive the selection.
  struct Context {
    LiveWeights& live;
    const RuntimeOptions& options;
    StatsRegistry& registry;
    ShardClient* group = nullptr;  // Null if this process holds every rank.
  };

  Selection(const Context& context, const OutputSpec& spec);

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
  std::shared_ptr<const Binding> bind() const;
  std::unique_ptr<Runner> make_runner() const;
  void put_back(Workspace* workspace);

  const Context context_;
  const std::shared_ptr<const OutputLayout> layout_;
  const std::shared_ptr<OutputPool> output_pool_;

  ForkSafeMutex mutex_;  // Guards the rest.
  std::shared_ptr<const Binding> binding_;
  std::unique_ptr<Workspace> idle_;
};

}  // namespace shardwright
