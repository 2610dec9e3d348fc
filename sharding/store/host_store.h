// The store of a GPU's shard that spills to the host: all its rows in pinned memory, and a row
// cache on the GPU. The kernels look rows up by themselves (quant/cuda/row_cache_body.h).

#pragma once

#include <memory>

#include "shardwright/sharding/store/gpu_ranks.h"
#include "shardwright/sharding/store/resident_weights.h"

namespace shardwright {

// Its cache starts empty, and with `given_up_bytes` less. `rank` must outlive the store.
std::unique_ptr<ShardStore> make_host_store(const StoredShape& shape, const ResidentShard& part,
                                            GpuRank& rank, int64_t given_up_bytes);

// The shard's rows as kernels see them, wherever they are kept. It lacks the table's own fields.
cuda::ShardRows gpu_rows_of(const ResidentShard& part);

}  // namespace shardwright
