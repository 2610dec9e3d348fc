// Turns a batch on a GPU into requests. A route that is too large for its rank's buffers is cut
// into chunks of whole bags. Micro-batch i is each rank's i-th message.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "shardwright/sharding/cuda/gpu_batch.h"
#include "shardwright/sharding/lookup/shard_client.h"

namespace shardwright {

// For one call. Its arguments must outlive it.
class GpuInputDist {
 public:
  // Counts each route's ids, in one launch with `checks`. If the plan sends anything, this waits
  // for the stream, since the host must know how much.
  GpuInputDist(const LookupPlan& plan, std::span<const cuda::CountTask> checks,
               const GpuBatch& batch, cuda::Scratch& scratch);

  // Queues the writing of the requests. `allocate` gives memory that lasts as long as the scratch.
  void pack(const ShardClient& client, const std::function<std::byte*(int64_t bytes)>& allocate);

  // There is at least one.
  std::span<const MicroBatch> micro_batches() const { return micro_batches_; }

  // These two are for the whole batch.
  MutableTensorView response(const ShardRoute& route) const;
  // Where each row of the response stood among the batch's ids. Null if the rows are in order.
  const int64_t* origins(const ShardRoute& route) const { return sent_[route.sent_index].origins; }

 private:
  struct Sent {
    const ShardRoute* route = nullptr;
    cuda::IdSelection selection;
    int64_t ids = 0;
    const int64_t* places = nullptr;  // [bags + 1], as in cuda::PackTask.
    int64_t* origins = nullptr;
    std::byte* response = nullptr;
  };

  // Consecutive bags of one route, which travel as one ShardLookup.
  struct Chunk {
    const Sent* sent = nullptr;
    int64_t first_bag = 0;  // Within the route.
    int64_t first_id = 0;
    int64_t bags = 0;
    int64_t ids = 0;

    int rank() const { return sent->route->set().rank; }
    int64_t request_bytes() const { return sent->route->routing.request_bytes(bags, ids); }
    std::span<std::byte> response() const;
  };

  std::vector<Chunk> cut(const Sent& sent, int64_t most_bytes) const;
  static cuda::PackTask pack_task(const Chunk& chunk, std::byte* request);

  const GpuBatch& batch_;
  cuda::Scratch& scratch_;
  std::vector<Sent> sent_;  // Beside LookupPlan::sent.
  uint64_t digest_ = 0;
  std::vector<ShardLookup> lookups_;
  std::vector<std::vector<RankMessage>> messages_;  // By micro-batch.
  std::vector<MicroBatch> micro_batches_;
};

}  // namespace shardwright
