// The part of each of a GPU rank's lookups that no call changes, on the host and on the GPU. It
// belongs to the version, so it lasts as long as the shards that it points to.

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardwright/core/shard_map.h"
#include "shardwright/quant/cuda/row_caches.h"

namespace shardwright {

class ResidentWeights;

class ResidentTasks {
 public:
  // Waits for `stream`, which is of the rank's GPU.
  ResidentTasks(const ResidentWeights& weights, int rank, cuda::Stream& stream);

  // The key names a shard of this rank. Its task lacks only its bags and its output.
  const cuda::LookupTask& at(const ShardKey& key) const { return tasks_[index_of(key)]; }
  // Of that shard. If it has a header, the task takes the rows that it gives, and not ids.
  const IdIndex& id_index(const ShardKey& key) const { return id_indices_[index_of(key)]; }
  int32_t index_of(const ShardKey& key) const {
    return first_tasks_[key.table][key.set] + key.feature;
  }
  const cuda::LookupTask* on_gpu() const {
    return reinterpret_cast<const cuda::LookupTask*>(memory_.get());
  }
  // Null if none of the rank's shards spills.
  cuda::RowCaches* caches() const { return caches_.get(); }

 private:
  std::vector<cuda::LookupTask> tasks_;
  std::vector<IdIndex> id_indices_;
  std::vector<std::vector<int32_t>> first_tasks_;  // By table and set.
  Memory memory_;
  std::unique_ptr<cuda::RowCaches> caches_;
};

}  // namespace shardwright
