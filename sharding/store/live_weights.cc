#include "shardwright/sharding/store/live_weights.h"

#include <algorithm>
#include <utility>

#include "shardwright/sharding/store/gpu_ranks.h"
#include "shardwright/sharding/store/resident_source.h"

namespace shardwright {

LiveWeights::LiveWeights(Version first, int64_t stated_row_alignment)
    : topology_(first.topology),
      stated_row_alignment_(stated_row_alignment),
      version_(std::make_shared<const Version>(std::move(first))),
      models_{version_->weights->model()},
      earlier_counts_(version_->weights->tables().size()) {}

const Model& LiveWeights::model() const {
  const std::lock_guard lock(version_mutex_);
  return models_.back();
}

std::shared_ptr<const Version> LiveWeights::current() const {
  const std::lock_guard lock(version_mutex_);
  return version_;
}

LoadInputs LiveWeights::reload_inputs(const Version& serving, const ShardingPlan& plan,
                                      const WeightSource& source) const {
  LoadInputs inputs{serving.weights->model(), topology_, plan, source, &serving};
  inputs.topology.row_alignment = stated_row_alignment_;
  return inputs;
}

void LiveWeights::add_user(const std::shared_ptr<VersionUser>& user) {
  const std::lock_guard lock(users_mutex_);
  std::erase_if(users_, [](const auto& other) { return other.expired(); });
  users_.push_back(user);
}

ChangeReport LiveWeights::write(const StagedRows& updates, Clock::time_point paused) {
  const PhaseFairMutex::WriteLock writing(*weights_mutex_);
  ++current()->id.updates;
  updates.write();
  return count_change(&ServingStats::updates, paused);
}

ChangeReport LiveWeights::replace(std::shared_ptr<const Version> next, Clock::time_point paused) {
  std::list<Model> resized;  // All that allocates comes first.
  if (next->weights->model() != model()) resized.push_back(next->weights->model());
  std::vector<TableStats> counts = earlier_counts_;

  const PhaseFairMutex::WriteLock writing(*weights_mutex_);
  for (size_t t = 0; t < counts.size(); ++t) current()->weights->tables()[t].add_to(counts[t]);
  if (GpuRanks* gpus = next->weights->gpus()) gpus->take_over_from(*current()->weights->gpus());
  {
    const std::lock_guard lock(version_mutex_);
    version_.swap(next);
    models_.splice(models_.end(), resized);
    earlier_counts_.swap(counts);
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
  for (size_t t = 0; t < stats.tables.size(); ++t) {
    stats.tables[t].missed_ids = earlier_counts_[t].missed_ids;
    stats.tables[t].cache_hits = earlier_counts_[t].cache_hits;
    stats.tables[t].cache_misses = earlier_counts_[t].cache_misses;
  }
  lock.unlock();
  for (size_t t = 0; t < stats.tables.size(); ++t) {
    version->weights->tables()[t].add_to(stats.tables[t]);
    stats.bytes += stats.tables[t].bytes;
  }
  version->weights->describe_reader(stats);
}

std::shared_ptr<const WeightSource> LiveWeights::view() const {
  const PhaseFairMutex::ReadLock reading(*weights_mutex_);
  return as_weight_source(current(), weights_mutex_);
}

}  // namespace shardwright
