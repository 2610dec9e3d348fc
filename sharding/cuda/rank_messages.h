// A call's routes, packed into as few transfers as the other ranks' buffers allow.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "shardwright/sharding/cuda/input_dist.h"

namespace shardwright {

// One piece of a call, for one rank: a block that goes there, and a block that comes back. Both lie
// on the home GPU.
struct RankMessage {
  int rank = 0;
  std::span<const GpuChunk> chunks;
  std::span<std::byte> out;  // Room for a label for each chunk, and then their messages.
  std::span<std::byte> back;

  // A piece may begin in the middle of a reply. So that the types stay aligned, the answering rank
  // writes its block this far past a multiple of 16.
  int64_t skew() const;
};

struct ShipmentRules {
  // A message's two blocks take at most this many bytes, unless it is down to a single bag.
  std::function<int64_t(int rank)> room_on;
  // Memory on the home for the blocks, which lasts as long as the call's scratch.
  std::function<std::byte*(int64_t bytes)> allocate;
  int64_t label_bytes = 0;  // A multiple of 8.
};

class RankMessages {
 public:
  // Queues the packing, and sets each route's `reply`.
  RankMessages(std::span<GpuRoute> routes, const ShipmentRules& rules, const GpuBatch& batch,
               cuda::Scratch& scratch);
  RankMessages(const RankMessages&) = delete;
  RankMessages& operator=(const RankMessages&) = delete;

  // By rank.
  const std::vector<RankMessage>& all() const { return messages_; }

 private:
  std::vector<GpuChunk> chunks_;
  std::vector<RankMessage> messages_;
};

}  // namespace shardwright
