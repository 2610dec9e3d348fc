// The GPUs of a model's ranks, and what the model keeps on each besides its shards.

#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "shardwright/core/batch.h"
#include "shardwright/core/footprint.h"
#include "shardwright/core/semaphore.h"
#include "shardwright/quant/cuda/fault_records.h"
#include "shardwright/quant/cuda/peer_access.h"
#include "shardwright/sharding/store/resident_tasks.h"
#include "shardwright/sharding/types/gpu_call.h"

namespace shardwright {

struct GpuRank {
  GpuRank(int rank_number, cuda::Gpu& rank_gpu, int64_t planned_buffer_bytes);

  void clear_deferred_faults();
  void set_reloads(uint64_t count);

  // What a call's kernels must check before they read a shard.
  cuda::ReloadGuard guard_for(bool is_captured) const;
  // For a message from another rank of this process, on `stream` and under `turn`.
  std::byte* service_buffer(int64_t bytes);

  const int number;
  cuda::Gpu& gpu;

  // For lookups on behalf of other ranks. Calls take turns to queue theirs, so they need one set of
  // buffers between them.
  const std::shared_ptr<cuda::Stream> stream;
  std::mutex turn;
  const int64_t buffer_bytes;

  std::optional<ResidentTasks> tasks;  // Set once the shards have their places.

  // For calls whose home this is.
  cuda::PeerBuffers message_buffers;
  cuda::FaultRecords fault_records;

  // The next four are handed on from version to version, because CUDA graphs hold its addresses.
  Memory deferred_faults;        // A cuda::Faults, for the calls that do not wait.
  uint64_t counted_bad_ids = 0;  // Those of them that have been reported. Guarded by `turn`.
  uint64_t reloads = 0;
  Memory reloads_on_gpu;  // The same, for a graph to compare with the number at its capture.

 private:
  // Guarded by `turn`.
  Memory service_buffer_;
  int64_t service_bytes_ = 0;
};

class GpuRanks {
 public:
  // Opens the GPUs of all ranks or, in a process of a group, of `only_rank`. Throws unless each has
  // room for its ranks' tables.
  GpuRanks(std::span<const Footprint> footprints, const GpuOptions& options,
           std::optional<int> only_rank, int max_in_flight);

  // Those in this process, ascending.
  std::deque<GpuRank>& all() { return ranks_; }
  GpuRank& at(int rank) { return ranks_.at(rank - ranks_.front().number); }

  // The rank that runs a call: the first on the batch's GPU.
  GpuRank& home_of(const Batch& batch);

  // Waits for all work on the ranks' GPUs.
  void synchronize();

  // For a reload, while no call runs. Deferred errors are kept, and graphs that were captured with
  // `old` no longer read its shards.
  void take_over_from(GpuRanks& old);

  // For calls that send requests to other ranks, and so hold buffers.
  Semaphore& calls_in_flight() { return calls_in_flight_; }

 private:
  std::deque<GpuRank> ranks_;
  Semaphore calls_in_flight_;
};

// The GPU that `options` name for a rank, if they name any.
std::optional<int> named_gpu(const GpuOptions& options, int rank, int world_size);

// The first GPU that holds any of the batch's tensors.
std::optional<int> gpu_of(const Batch& batch);

}  // namespace shardwright
