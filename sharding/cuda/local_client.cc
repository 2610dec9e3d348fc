#include "shardwright/sharding/cuda/local_client.h"

#include <algorithm>
#include <bit>

#include "shardwright/core/error.h"

namespace shardwright {

LocalClient::~LocalClient() {
  try {
    join();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): an earlier error is on its way up.
  }
}

void LocalClient::start(std::span<GpuRoute> routes, const GpuBatch& batch) {
  const auto allocate = [&](int64_t bytes) {
    const auto size = static_cast<uint64_t>(std::max(bytes, home_rank_.gpu.granule_bytes()));
    return home_.keep(
        home_rank_.asking_buffers.lend(static_cast<int64_t>(std::bit_ceil(size)), home_.stream()));
  };
  const auto room_on = [&](int rank) { return ranks_.at(rank).buffer_bytes; };
  const RankMessages messages(routes, {room_on, allocate}, batch, home_);
  for (const RankMessage& message : messages.all()) answer(message);
}

void LocalClient::answer(const RankMessage& message) {
  GpuRank& peer = ranks_.at(message.rank);
  const std::lock_guard turn(peer.turn);
  cuda::Stream& stream = *peer.stream;
  if (busy_.empty() || busy_.back() != &peer) {
    busy_.push_back(&peer);
    stream.wait_for(home_.stream());
  }
  const int home = home_.device().index;
  const int here = peer.gpu.id().index;
  cuda::Scratch scratch(stream);
  const int64_t back_at = round_up(std::ssize(message.out), 16) + message.skew();
  std::byte* const in = peer.answering_buffer(back_at + std::ssize(message.back));
  std::byte* const back = in + back_at;
  cuda::Lookups lookups;
  for (const GpuChunk& chunk : message.chunks) {
    chunk.add_lookup(in + (chunk.message - message.out.data()),
                     back + (chunk.reply() - message.back.data()), lookups);
  }
  stream.copy({here, in}, {home, message.out.data()}, std::ssize(message.out));
  lookups.launch(scratch);
  stream.copy({home, message.back.data()}, {here, back}, std::ssize(message.back));
}

void LocalClient::join() {
  for (; !busy_.empty(); busy_.pop_back()) home_.stream().wait_for(*busy_.back()->stream);
}

}  // namespace shardwright
