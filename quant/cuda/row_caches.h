// Keeps the lookups in one rank's row caches apart from the kernel that fills those.
//
// The caches have a stream of their own. A call's stream waits for it before the lookup, and it
// waits for that lookup before it fills. So a call never waits for its own misses to be taken in,
// but the cached lookups of different streams run one after another.

#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "shardwright/quant/cuda/scratch.h"

namespace shardwright::cuda {

// Any thread may call.
class RowCaches {
 public:
  // One task for each shard of the GPU that has a cache.
  RowCaches(Gpu& gpu, const TaskList<FillCacheTask>& shards);

  // `stream` must not be capturing.
  void launch(const CachedLookupKernel& lookups, Stream& stream);

  // Lets `queue` add work that runs while no lookup does, and waits for it.
  void between_lookups(const std::function<void(Stream&)>& queue);

 private:
  const std::shared_ptr<Stream> stream_;
  Scratch scratch_;
  const FillCacheKernel fill_;
  std::mutex mutex_;
};

}  // namespace shardwright::cuda
