#include "shardwright/sharding/cpu/output_pool.h"

#include <algorithm>

#include "shardwright/core/arithmetic.h"

namespace shardwright {
namespace {

// malloc reuses smaller blocks by itself.
constexpr int64_t kLeastPooledBytes = int64_t{128} << 10;

}  // namespace

Tensor OutputPool::matrix(ScalarType type, int64_t rows, int64_t columns) {
  const int64_t bytes = saturating_mul(saturating_mul(rows, columns), element_bytes(type));
  if (bytes < kLeastPooledBytes) return Tensor::matrix(type, rows, columns);
  Block block = take(bytes);
  std::byte* data = block.memory.get();
  Memory memory(data, [pool = weak_from_this(), block = std::move(block)](std::byte*) mutable {
    if (const std::shared_ptr<OutputPool> alive = pool.lock()) alive->keep(std::move(block));
  });
  return {MutableTensorView::matrix(data, type, rows, columns), std::move(memory)};
}

OutputPool::Block OutputPool::take(int64_t bytes) {
  {
    const std::lock_guard lock(mutex_);
    // The newest is the likeliest to be in cache.
    const auto found = std::find_if(kept_.rbegin(), kept_.rend(), [&](const Block& block) {
      return block.bytes >= bytes && block.bytes / 2 <= bytes;
    });
    if (found != kept_.rend()) {
      Block block = std::move(*found);
      kept_.erase(std::prev(found.base()));
      return block;
    }
  }
  return {host_device().allocate(bytes), bytes};
}

void OutputPool::keep(Block block) {
  Block oldest;  // Freed after the lock is released.
  const std::lock_guard lock(mutex_);
  kept_.push_back(std::move(block));
  if (kept_.size() <= most_kept_) return;
  oldest = std::move(kept_.front());
  kept_.erase(kept_.begin());
}

}  // namespace shardwright
