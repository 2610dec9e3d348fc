#include "shardwright/sharding/store/live_weights.h"

#include <utility>

#include "shardwright/sharding/store/gpu_ranks.h"
#include "shardwright/sharding/store/resident_source.h"

namespace shardwright {

LiveWeights::LiveWeights(Version first, int64_t stated_row_alignment)
    : model_(first.weights->model()),
      topology_(first.topology),
      stated_row_alignment_(stated_row_alignment),
      version_(std::make_shared<const Version>(std::move(first))) {}

std::shared_ptr<const Version> LiveWeights::current() const {
  const std::lock_guard lock(version_mutex_);
  return version_;
}

LoadInputs LiveWeights::reload_inputs(const Version& serving, const ShardingPlan& plan,
                                      const WeightSource& source) const {
  LoadInputs inputs{model_, topology_, plan, source, &serving};
  inputs.topology.row_alignment = stated_row_alignment_;
  return inputs;
}

void LiveWeights::add_user(const std::shared_ptr<VersionUser>& user) {
  const std::lock_guard lock(users_mutex_);
  std::erase_if(users_, [](const auto& other) { return other.expired(); });
  users_.push_back(user);
}

ChangeReport LiveWeights::write(std::span<const StagedRows> updates, Clock::time_point paused) {
  const PhaseFairMutex::WriteLock writing(*weights_mutex_);
  ++current()->id.updates;
  for (const StagedRows& rows : updates) rows.write();
  return count_change(&ServingStats::updates, paused);
}

ChangeReport LiveWeights::replace(std::shared_ptr<const Version> next, Clock::time_point paused) {
  const PhaseFairMutex::WriteLock writing(*weights_mutex_);
  if (GpuRanks* gpus = next->weights->gpus()) gpus->take_over_from(*current()->weights->gpus());
  {
    const std::lock_guard lock(version_mutex_);
    version_.swap(next);
  }
  const std::lock_guard lock(users_mutex_);
  for (const std::weak_ptr<VersionUser>& user : users_) {
    if (const std::shared_ptr<VersionUser> alive = user.lock()) alive->drop_version();
  }
  return count_change(&ServingStats::reloads, paused);
}

ChangeReport LiveWeights::count_change(int64_t ServingStats::* kind, Clock::time_point paused) {
  const std::chrono::nanoseconds pause = Clock::now() - paused;
  const std::lock_guard lock(version_mutex_);
  ++(changes_.*kind);
  ++changes_.pauses.counts[LatencyHistogram::bin_of(pause.count())];
  return {++changes_.version, std::chrono::duration<double, std::milli>(pause).count()};
}

void LiveWeights::add_to(ServingStats& stats) const {
  std::unique_lock lock(version_mutex_);
  const std::shared_ptr<const Version> version = version_;
  stats.version = changes_.version;
  stats.updates = changes_.updates;
  stats.reloads = changes_.reloads;
  stats.pauses = changes_.pauses;
  lock.unlock();
  for (size_t t = 0; t < stats.tables.size(); ++t) {
    if (version->weights->tables()[t].shares_rows) continue;
    for (const ResidentShard& part : version->weights->tables()[t].shards) {
      if (part.memory != nullptr) stats.tables[t].bytes += part.layout.total_bytes;
    }
    stats.bytes += stats.tables[t].bytes;
  }
}

std::shared_ptr<const WeightSource> LiveWeights::view() const {
  const PhaseFairMutex::ReadLock reading(*weights_mutex_);
  return as_weight_source(current(), weights_mutex_);
}

}  // namespace shardwright
