// Sends ids from the rank that has a batch to shards on other ranks.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/quant/cuda/lookups.h"
#include "shardwright/sharding/cuda/gpu_batch.h"
#include "shardwright/sharding/cuda/gpu_schedule.h"

namespace shardwright {

// The ids of some bags for one shard, which answers with a row for each bag or, in a sequence, for
// each id. A message holds, each part at a multiple of 8 bytes:
//
//   int64 offsets [bags + 1]    unless it is a sequence
//   ids                         int32 if the table's all fit; -1 for a bad one
//   fp32 weights                if the table takes them from the batch
struct GpuMessage {
  const ShardUse* shard = nullptr;
  int64_t bags = 0;
  int64_t ids = 0;

  bool has_wide_ids() const;
  int64_t ids_at() const;
  int64_t weights_at() const;
  int64_t bytes() const;

  int64_t reply_rows() const { return shard->is_sequence ? ids : bags; }
  int64_t reply_bytes() const;
  MutableTensorView reply_at(std::byte* memory) const;

  // The lookup that answers it, on the shard's GPU.
  void add_lookup(const std::byte* message, std::byte* reply, cuda::Lookups& lookups) const;
};

// All that one call sends to one shard for one output.
struct GpuRoute : GpuMessage {
  const int64_t* offsets = nullptr;  // Of its bags, in the batch.
  bool needs_origins = false;

  // Set by count_ids().
  const int64_t* places = nullptr;  // [bags + 1], as in cuda::PackTask.
  int64_t* origins = nullptr;
  // Set by RankMessages: where the answer will lie, on the home GPU.
  std::byte* reply = nullptr;
};

// Counts each route's ids, in one launch with `checks`. If there are routes this waits for the
// stream, since the host must know how much to send. Unless `digest` is null, it gets one of the
// routes' ids and weights.
void count_ids(std::span<GpuRoute> routes, std::span<const cuda::CountTask> checks,
               const GpuBatch& batch, cuda::Scratch& scratch, uint64_t* digest);

// A run of a route's bags, which travels as one message.
struct GpuChunk : GpuMessage {
  const GpuRoute* route = nullptr;
  int64_t first_bag = 0;  // Within the route.
  int64_t first_id = 0;
  std::byte* message = nullptr;

  std::byte* reply() const;
};

// Cuts a route so that no message and its answer exceed `most_bytes`, unless a single bag does. If
// it has to cut, it waits for the stream.
std::vector<GpuChunk> cut_route(const GpuRoute& route, int64_t most_bytes, cuda::Stream& stream);

// Writes each chunk's `message`.
void pack_chunks(std::span<const GpuChunk> chunks, const GpuBatch& batch, cuda::Scratch& scratch);

}  // namespace shardwright
