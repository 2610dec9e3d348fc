#include "shardwright/sharding/cuda/local_client.h"

#include <algorithm>
#include <bit>

#include "shardwright/sharding/cuda/gpu_shard_service.h"

namespace shardwright {

std::byte* LocalClient::allocate(int64_t bytes) {
  const auto size = static_cast<uint64_t>(std::max(bytes, home_.gpu.granule_bytes()));
  return scratch_.keep(
      home_.message_buffers.lend(static_cast<int64_t>(std::bit_ceil(size)), scratch_.stream()));
}

void LocalClient::start(const MicroBatch& batch) {
  for (const auto& [rank, lookups, request, response] : batch.messages) {
    GpuRank& peer = version_.weights->gpus()->at(rank);
    const std::lock_guard turn(peer.turn);
    cuda::Stream& stream = *peer.stream;
    busy_.push_back(&peer);
    stream.wait_for(scratch_.stream());

    const int home = home_.gpu.id().index;
    const int here = peer.gpu.id().index;
    const int64_t out_at = round_up(std::ssize(request), kResponseAlignment) + skew_of(response);
    std::byte* const in = peer.service_buffer(out_at + std::ssize(response));
    stream.copy({here, in}, {home, request.data()}, std::ssize(request));
    const ShardRequest served{.sender = home_.number,
                              .is_from_this_process = true,
                              .version = version_.id,
                              .lookups = lookups,
                              .arrays = {in, request.size()},
                              .response = {in + out_at, response.size()}};
    GpuShardService(version_, rank).serve({&served, 1});
    stream.copy({home, response.data()}, {here, in + out_at}, std::ssize(response));
  }
}

void LocalClient::finish() {
  for (; !busy_.empty(); busy_.pop_back()) scratch_.stream().wait_for(*busy_.back()->stream);
}

}  // namespace shardwright
