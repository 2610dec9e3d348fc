#include "shardwright/quant/cuda/row_caches.h"

namespace shardwright::cuda {

RowCaches::RowCaches(Gpu& gpu, const TaskList<FillCacheTask>& shards)
    : stream_(gpu.new_stream()), scratch_(*stream_), fill_{shards.upload(scratch_)} {}

void RowCaches::launch(const CachedLookupKernel& lookups, Stream& stream) {
  if (lookups.blocks() == 0) return;
  const std::lock_guard lock(mutex_);
  stream.wait_for(*stream_);
  stream.launch(lookups);
  stream_->wait_for(stream);
  stream_->launch(fill_);
}

void RowCaches::between_lookups(const std::function<void(Stream&)>& queue) {
  std::unique_lock lock(mutex_);
  queue(*stream_);
  lock.unlock();
  stream_->synchronize();
}

}  // namespace shardwright::cuda
