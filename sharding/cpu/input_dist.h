// Turns a batch on the host into requests. A batch that is too large for the ranks' buffers is cut
// into micro-batches, at the same fraction of every feature's bags.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/sharding/lookup/bound_batch.h"
#include "shardwright/sharding/lookup/shard_client.h"
#include "shardwright/sharding/store/rank_buffers.h"

namespace shardwright {

// Reused from call to call, with its buffers. Its arguments must outlive it.
class InputDist {
 public:
  // Some of a feature's bags.
  struct Bags {
    int64_t begin = 0;      // Among the feature's.
    int64_t first_bag = 0;  // In the batch.
    int64_t bags = 0;
    int64_t first_id = 0;
    int64_t ids = 0;
  };

  // One route's part of a micro-batch.
  struct Sent {
    Bags source;
    int64_t ids = 0;  // Fewer than the source's, if they are bucketized.
    bool gets_stored_rows = false;
    int64_t request_at = 0;
    int64_t response_at = 0;
    size_t first_owner = 0;
  };

  InputDist(const LookupPlan& plan, const BoundBatch& batch) : plan_(plan), batch_(batch) {}

  // For the batch that has just been bound.
  void start();
  // The result, and what the methods below return, last until the next call.
  MicroBatch next(const ShardClient& client);
  // Once the responses have been used: gives back any memory that the client has lent.
  void drop_responses() { lent_.clear(); }

  const LookupPlan& plan() const { return plan_; }
  const BoundBatch& batch() const { return batch_; }
  // What it keeps for the next call.
  int64_t buffer_bytes() const {
    return requests_.capacity_bytes() + responses_.capacity_bytes() +
           static_cast<int64_t>(owners_.capacity() * sizeof(int32_t));
  }
  const Sent& sent(const ShardRoute& route) const { return sent_[route.sent_index]; }
  // As the route travels in this micro-batch.
  ShardRouting routing(const ShardRoute& route) const {
    return sent(route).gets_stored_rows ? route.routing.as_stored_rows() : route.routing;
  }
  int64_t response_rows(const ShardRoute& route) const {
    return routing(route).response_rows(sent(route).source.bags, sent(route).ids);
  }
  const std::byte* response(const ShardRoute& route) const {
    return response_of(route.set().rank).data() + sent(route).response_at;
  }
  // For each id of a bucketized output, which of its routes takes the id, or -1 if none does.
  std::span<const int32_t> owners(const OutputLookup& output) const;

 private:
  static constexpr int64_t kWhole = int64_t{1} << 62;

  struct MessageSize {
    size_t first_lookup = 0;
    int64_t lookups = 0;
    int64_t array_bytes = 0;
    int64_t response_bytes = 0;
  };

  // Returns whether the micro-batch could be cut further.
  bool cut_features();
  void measure_routes(bool may_get_stored_rows);
  void bucketize(const OutputLookup& output);
  void lay_out_messages();
  void allocate_messages(const ShardClient& client);
  std::span<std::byte> response_of(int rank) const {
    if (!lent_[rank]) return responses_[rank];
    return {lent_[rank].get(), static_cast<size_t>(sizes_[rank].response_bytes)};
  }
  // Null if the route needs no request from this rank.
  std::byte* request_of(const ShardRoute& route) const;
  void write_whole(const ShardRoute& route) const;
  template <typename Id>
  void write_bucketized(const OutputLookup& output) const;
  uint64_t digest() const;

  const LookupPlan& plan_;
  const BoundBatch& batch_;
  // As fractions of kWhole. The width is a power of two that divides both.
  int64_t begin_ = 0;
  int64_t end_ = 0;

  std::vector<Bags> done_;  // The previous micro-batch's.
  std::vector<Bags> features_;
  std::vector<Sent> sent_;  // Beside LookupPlan::sent.
  std::vector<int32_t> owners_;
  std::vector<MessageSize> sizes_;  // By rank.
  std::vector<ShardLookup> lookups_;
  std::vector<RankMessage> messages_;
  RankBuffers requests_;
  RankBuffers responses_;
  std::vector<Memory> lent_;  // By rank. One that is not null takes the place of its `responses_`.
};

}  // namespace shardwright
