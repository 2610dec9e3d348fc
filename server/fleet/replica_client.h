// Takes one request's lookups to a replica of each rank, all at once. It tries another replica if
// one fails, and a second if one is slow.

#pragma once

#include <exception>

#include "shardwright/server/fleet/replica_pool.h"
#include "shardwright/server/fleet/shard_endpoint.h"
#include "shardwright/sharding/lookup/shard_client.h"

namespace shardwright::server {

// No replica of some rank has the state any more, so the request must start again.
struct StateLost : std::exception {};

class ReplicaClient final : public ShardClient {
 public:
  struct Context {
    ReplicaPool& pool;
    const ShardEndpoint& own;  // It answers for the ranks that the pool lacks.
    BufferBudget& buffers;
  };

  ReplicaClient(const Context& context, uint64_t state, Clock::time_point deadline)
      : pool_(context.pool),
        own_(context.own),
        memory_(context.buffers),
        state_(state),
        deadline_(deadline) {}

  // A larger request takes several rounds.
  int64_t room_bytes(int /*rank*/) const override { return int64_t{16} << 20; }
  int64_t label_bytes() const override { return 0; }

 private:
  class Round;

  void start(const MicroBatch& batch) override { messages_ = batch.messages; }
  void finish() override;

  ReplicaPool& pool_;
  const ShardEndpoint& own_;
  Reservation memory_;
  const uint64_t state_;
  const Clock::time_point deadline_;
  std::span<const RankMessage> messages_;
};

}  // namespace shardwright::server
