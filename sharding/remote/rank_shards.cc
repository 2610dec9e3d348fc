#include "shardwright/sharding/remote/rank_shards.h"

#include <algorithm>
#include <mutex>

#include "shardwright/core/digest.h"
#include "shardwright/quant/cuda/scratch.h"
#include "shardwright/sharding/cpu/cpu_shard_service.h"
#include "shardwright/sharding/cuda/gpu_shard_service.h"

namespace shardwright {

RankShards::RankShards(const PlacedCheckpoint& checkpoint, int rank, const RuntimeOptions& options)
    : rank_(rank), executor_(options.executor), version_(checkpoint.version) {
  const auto weights = std::make_shared<ResidentWeights>(
      *checkpoint.model, version_.topology, version_.placement, checkpoint.has_remapping, rank,
      StoreOptions{options.gpu, options.files});
  weights->fill(checkpoint.readers, {*executor_, options.load_progress});
  version_.weights = weights;
  if (weights->gpus() != nullptr) {
    service_ = std::make_unique<GpuShardService>(version_, rank);
  } else {
    service_ = std::make_unique<CpuShardService>(version_, rank, *executor_);
  }
  states_.emplace_back().digest = checkpoint.digest;
}

std::vector<WeightsState> RankShards::states() const {
  const PhaseFairMutex::ReadLock reading(mutex_);
  return {states_.begin(), states_.end()};
}

RankShards::State* RankShards::find(uint64_t digest) {
  const auto state = std::ranges::find(states_.rbegin(), states_.rend(), digest, &State::digest);
  return state == states_.rend() ? nullptr : &*state;
}

void RankShards::swap_in(int64_t updates) {
  const auto rows_of = [&](int64_t update) -> const StagedRows& {
    return *states_[update - states_.front().updates].rows;
  };
  for (; updates_in_arena_ < updates; ++updates_in_arena_) rows_of(updates_in_arena_ + 1).write();
  for (; updates_in_arena_ > updates; --updates_in_arena_) rows_of(updates_in_arena_).undo();
}

bool RankShards::in_state(uint64_t digest, const std::function<void()>& body) {
  {
    const PhaseFairMutex::ReadLock reading(mutex_);
    const State* const state = find(digest);
    if (state == nullptr) return false;
    if (state->updates == updates_in_arena_) return body(), true;
  }
  // The body runs under this lock, so that callers who want different states all get their turns.
  const PhaseFairMutex::WriteLock writing(mutex_);
  const State* const state = find(digest);
  if (state == nullptr) return false;
  swap_in(state->updates);
  body();
  return true;
}

void RankShards::add_update(std::span<const TableUpdate> tables, uint64_t update_digest) {
  std::vector<RowUpdate> updates;
  int64_t bytes = 0;
  for (const auto& [table, ids, rows] : tables) {
    const RowUpdate& update =
        updates.emplace_back(quantize_update(weights().model(), table, ids, rows));
    bytes += 2 * (std::ssize(update.rows) + std::ssize(update.ids) * int64_t{sizeof(int64_t)});
  }
  const WeightsState newest = states_.back();
  StagedRows staged(weights(), StagedRows::OldRows::kKept);
  in_state(newest.digest, [&] {
    for (const RowUpdate& update : updates) staged.add(update);
    staged.finish();
  });

  const PhaseFairMutex::WriteLock writing(mutex_);
  State& state = states_.emplace_back();
  state.digest = Digest().add(newest.digest).add(update_digest).value();
  state.updates = newest.updates + 1;
  state.rows = std::move(staged);
  state.bytes = bytes;
}

bool RankShards::serve(uint64_t digest, ShardRequest request) {
  request.version = version_.id;
  return in_state(digest, [&] {
    weights().gpus() == nullptr ? service_->serve({&request, 1}) : serve_on_gpu(request);
  });
}

void RankShards::serve_on_gpu(const ShardRequest& request) const {
  GpuRank& rank = weights().gpus()->at(rank_);
  const std::lock_guard turn(rank.turn);
  cuda::Scratch scratch(*rank.stream);
  std::byte* const arrays = scratch.bytes(std::ssize(request.arrays));
  rank.stream->upload(arrays, request.arrays.data(), std::ssize(request.arrays));
  const int64_t skew = skew_of(request.response);
  const int64_t response_bytes = std::ssize(request.response);
  ShardRequest on_gpu = request;
  on_gpu.arrays = {arrays, request.arrays.size()};
  on_gpu.response = {scratch.bytes(skew + response_bytes) + skew, request.response.size()};
  // The padding between lookups comes back too.
  rank.stream->upload(on_gpu.response.data(), request.response.data(), response_bytes);
  service_->serve({&on_gpu, 1});
  rank.stream->download(request.response.data(), on_gpu.response.data(), response_bytes);
}

bool RankShards::keep(uint64_t digest) {
  const PhaseFairMutex::ReadLock reading(mutex_);
  State* const state = find(digest);
  if (state != nullptr) state->wanted = Clock::now();
  return state != nullptr;
}

bool RankShards::forget_oldest(Clock::time_point replaced_before, Clock::time_point wanted_before) {
  if (states_.size() == 1 || states_[1].added >= replaced_before ||
      states_[0].wanted.load() >= wanted_before) {
    return false;
  }
  std::optional<StagedRows> freed_after_the_lock;
  const PhaseFairMutex::WriteLock writing(mutex_);
  swap_in(std::max(updates_in_arena_, states_[1].updates));
  states_.pop_front();
  states_.front().rows.swap(freed_after_the_lock);
  states_.front().bytes = 0;
  return true;
}

int64_t RankShards::history_bytes() const {
  const PhaseFairMutex::ReadLock reading(mutex_);
  int64_t bytes = 0;
  for (const State& state : states_) bytes += state.bytes;
  return bytes;
}

}  // namespace shardwright
