// The version that is serving, and the two ways in which it changes. All of a model's handles share
// one of these.

#pragma once

#include <chrono>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "shardwright/core/fork.h"
#include "shardwright/core/phase_fair_mutex.h"
#include "shardwright/sharding/store/pins.h"
#include "shardwright/sharding/store/row_update.h"
#include "shardwright/sharding/store/version.h"
#include "shardwright/sharding/types/stats.h"

namespace shardwright {

// Something that keeps what it has worked out from a version.
class VersionUser {
 public:
  virtual ~VersionUser() = default;

  // Another version has taken that one's place.
  virtual void drop_version() = 0;
};

// Any thread may call. Whoever makes changes makes them one at a time.
class LiveWeights {
 public:
  using Clock = std::chrono::steady_clock;

  // `stated_row_alignment` is the topology's, before the first plan widened it.
  LiveWeights(Version first, int64_t stated_row_alignment);

  // These two outlast every version. The model is that of the current one.
  const Model& model() const;
  const Topology& topology() const { return topology_; }

  std::shared_ptr<const Version> current() const;
  // The caller keeps `serving`, which is current(), alive.
  LoadInputs reload_inputs(const Version& serving, const ShardingPlan& plan,
                           const WeightSource& source) const;

  // Rows do not change, nor is the version replaced, while anyone holds a read lock.
  PhaseFairMutex& weights_mutex() const { return *weights_mutex_; }
  Pins& pins() const { return *pins_; }
  void add_user(const std::shared_ptr<VersionUser>& user);

  // Both take the write lock. A group has held requests back since `paused` already. The caller of
  // replace() should still hold the old version, so that it is not freed during the pause.
  ChangeReport write(const StagedRows& updates, Clock::time_point paused = Clock::now());
  ChangeReport replace(std::shared_ptr<const Version> next,
                       Clock::time_point paused = Clock::now());

  // Fills in the bytes, and the counts of changes.
  void add_to(ServingStats& stats) const;
  std::shared_ptr<const WeightSource> view() const;

 private:
  // `kind` is ServingStats::updates or reloads.
  ChangeReport count_change(int64_t ServingStats::* kind, Clock::time_point paused);

  const Topology topology_;
  const int64_t stated_row_alignment_;
  const std::shared_ptr<PhaseFairMutex> weights_mutex_ =
      std::make_shared<PhaseFairMutex>();                        // Views may outlive the model.
  const std::shared_ptr<Pins> pins_ = std::make_shared<Pins>();  // So may snapshots.

  mutable ForkSafeMutex version_mutex_;
  std::shared_ptr<const Version> version_;
  // The next three are guarded by version_mutex_ too.
  std::list<Model> models_;  // Each that has served, the current one last.
  ServingStats changes_;
  std::vector<TableStats> earlier_counts_;  // By table, of replaced versions. Only counts are used.
  ForkSafeMutex users_mutex_;
  std::vector<std::weak_ptr<VersionUser>> users_;
};

}  // namespace shardwright
