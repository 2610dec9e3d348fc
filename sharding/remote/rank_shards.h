// One rank's shards, which can answer as they were before each of their latest updates. Ranks apply
// an update at different moments, so a caller names the state that it wants from all of them.
//
// The arena holds one state. The others are kept as the rows in which they differ, and a request
// for one of them swaps those rows in. So an update takes effect when it is first asked for, and
// lookups cost the same as without a history, on a CPU and on a GPU.

#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "shardwright/core/phase_fair_mutex.h"
#include "shardwright/sharding/lookup/shard_service.h"
#include "shardwright/sharding/remote/placed_checkpoint.h"
#include "shardwright/sharding/sharded_model.h"
#include "shardwright/sharding/store/row_update.h"

namespace shardwright {

struct WeightsState {
  uint64_t digest = 0;  // Of the checkpoint, the plan, and every update so far.
  int64_t updates = 0;

  bool operator==(const WeightsState&) const = default;
};

// Any thread may call, but only one may add and forget states.
class RankShards {
 public:
  using Clock = std::chrono::steady_clock;

  // The first state has the checkpoint's digest. `options` has an executor.
  RankShards(const PlacedCheckpoint& checkpoint, int rank, const RuntimeOptions& options);

  // Oldest first, and never empty.
  std::vector<WeightsState> states() const;

  // Adds a state after the newest. If it throws, there is none.
  void add_update(std::span<const TableUpdate> tables, uint64_t update_digest);

  // As ShardService::serve(), with both blocks on the host. Returns false if it lacks the state.
  bool serve(uint64_t digest, ShardRequest request);

  // Says that a caller still wants a state. Returns whether it has that one.
  bool keep(uint64_t digest);

  // Drops the oldest state, if it was replaced and last wanted before these times. Returns whether
  // it did.
  bool forget_oldest(Clock::time_point replaced_before, Clock::time_point wanted_before);

  // About what the states take, beyond the shards.
  int64_t history_bytes() const;

  const ResidentWeights& weights() const { return *version_.weights; }

 private:
  struct State : WeightsState {
    std::optional<StagedRows> rows;  // They lead here from the state before.
    int64_t bytes = 0;
    Clock::time_point added = Clock::now();
    std::atomic<Clock::time_point> wanted = Clock::time_point::min();
  };

  // Calls `body` while the arena holds that state. Returns false if there is no such state.
  bool in_state(uint64_t digest, const std::function<void()>& body);
  // These need the lock, and the second needs it for writing.
  State* find(uint64_t digest);
  void swap_in(int64_t updates);
  void serve_on_gpu(const ShardRequest& request) const;

  const int rank_;
  const std::shared_ptr<Executor> executor_;
  Version version_;
  std::unique_ptr<ShardService> service_;

  mutable PhaseFairMutex mutex_;  // Guards the arena, and the rest.
  std::deque<State> states_;
  int64_t updates_in_arena_ = 0;
};

}  // namespace shardwright
