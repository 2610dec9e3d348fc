#include "shardwright/sharding/cuda/rank_messages.h"

namespace shardwright {
namespace {

constexpr int64_t kAlignment = 16;

// The replies lie in the routes' order, so those of one message are one block.
void place_replies(std::span<GpuRoute> routes, const ShipmentRules& rules) {
  int64_t bytes = 0;
  for (const GpuRoute& route : routes) bytes += round_up(route.reply_bytes(), kAlignment);
  std::byte* next = rules.allocate(bytes);
  for (GpuRoute& route : routes) {
    route.reply = next;
    next += round_up(route.reply_bytes(), kAlignment);
  }
}

// How many of the chunks go with the first.
size_t count_companions(std::span<const GpuChunk> chunks, int64_t room, int64_t label_bytes) {
  size_t count = 0;
  for (int64_t bytes = 0; count < chunks.size(); ++count) {
    const GpuChunk& chunk = chunks[count];
    bytes += label_bytes + chunk.bytes() + chunk.reply_bytes();
    if (chunk.shard->rank != chunks.front().shard->rank || (count > 0 && bytes > room)) break;
  }
  return count;
}

}  // namespace

int64_t RankMessage::skew() const {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(back.data()) % kAlignment);
}

RankMessages::RankMessages(std::span<GpuRoute> routes, const ShipmentRules& rules,
                           const GpuBatch& batch, cuda::Scratch& scratch) {
  if (routes.empty()) return;
  const int64_t label_bytes = rules.label_bytes;
  place_replies(routes, rules);
  int64_t bytes = 0;
  for (const GpuRoute& route : routes) {
    const int64_t room = rules.room_on(route.shard->rank) - label_bytes;
    for (const GpuChunk& chunk : cut_route(route, room, scratch.stream())) {
      bytes += label_bytes + chunks_.emplace_back(chunk).bytes();
    }
  }

  std::byte* next = rules.allocate(bytes);
  for (std::span<GpuChunk> left = chunks_; !left.empty();) {
    const int rank = left.front().shard->rank;
    const std::span<GpuChunk> own =
        left.first(count_companions(left, rules.room_on(rank), label_bytes));
    std::byte* const start = next;
    next += label_bytes * std::ssize(own);
    for (GpuChunk& chunk : own) {
      chunk.message = next;
      next += chunk.bytes();
    }
    messages_.push_back({rank,
                         own,
                         {start, next},
                         {own.front().reply(), own.back().reply() + own.back().reply_bytes()}});
    left = left.subspan(own.size());
  }
  pack_chunks(chunks_, batch, scratch);
}

}  // namespace shardwright
