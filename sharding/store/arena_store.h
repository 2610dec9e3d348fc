// The store of rows that lie in a rank's arena, on the host or on a GPU.

#pragma once

#include <memory>

#include "shardwright/quant/cuda/gpu.h"
#include "shardwright/sharding/store/shard_store.h"

namespace shardwright {

// `stream` is of the arena's GPU, or null on the host. Both it and the memory must outlive the
// store.
std::unique_ptr<ShardStore> make_arena_store(ResidentColumns columns, cuda::Stream* stream);

}  // namespace shardwright
