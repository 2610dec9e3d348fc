#include "shardwright/sharding/store/host_store.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <utility>

#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/sharding/store/arena_store.h"
#include "shardwright/sharding/types/stats.h"

namespace shardwright {
namespace {

void clear(std::byte* memory, int64_t bytes, cuda::Stream& stream) {
  constexpr int64_t kStepBytes = int64_t{1} << 20;
  const std::vector<std::byte> zeros(std::min(bytes, kStepBytes));
  for (int64_t done = 0; done < bytes; done += kStepBytes) {
    stream.upload(memory + done, zeros.data(), std::min(kStepBytes, bytes - done));
  }
}

class HostStore final : public ShardStore {
 public:
  HostStore(const StoredShape& stored, const ResidentShard& part, GpuRank& rank,
            int64_t given_up_bytes)
      : ShardStore(stored, true),
        on_host_(
            make_arena_store({stored, segments_of_one_shard(part.shard.row_offset, part.shard.rows,
                                                            stored.rows, part.row_memory)},
                             nullptr)),
        rows_(gpu_rows_of(part)),
        layout_(part.cache),
        index_(part.memory),
        rank_(rank),
        given_up_bytes_(given_up_bytes) {
    clear(index_, layout_.slots_offset, *rank.stream);
    allocate_slots();
    start_empty(*rank.stream);
    rank.stream->synchronize();
  }

  // Its rows are lost, and come back as they are asked for.
  void give_up_cache(int64_t bytes) override {
    const std::lock_guard lock(resizing_);
    const auto restart = [this](cuda::Stream& stream) { start_empty(stream); };
    given_up_bytes_ += bytes;
    slot_count_ = 0;
    rank_.tasks->caches()->between_lookups(restart);
    slots_.reset();
    allocate_slots();
    rank_.tasks->caches()->between_lookups(restart);
  }

  int64_t find_rows(const TensorView& rows, const std::byte** addresses, float* weights,
                    RowFetch* fetch) const override {
    return on_host_->find_rows(rows, addresses, weights, fetch);
  }

  Tensor read_rows(std::span<const int64_t> rows) const override {
    return on_host_->read_rows(rows);
  }

  Write prepare_write(std::vector<int64_t> rows, Tensor bytes) override {
    const Tensor changed = cuda::copy_to_gpu(view_of(rows), *rank_.stream);
    rank_.stream->synchronize();
    return [this, changed, write = on_host_->prepare_write(std::move(rows), std::move(bytes))] {
      const std::lock_guard lock(resizing_);
      write();
      rank_.stream->launch(
          cuda::RefreshCacheKernel{rows_, changed.view.as<int64_t>(), changed.view.rows()});
      rank_.stream->synchronize();
    };
  }

  void add_to(TableStats& stats) const override {
    std::array<int64_t, 2> counts = {};
    TensorView on_gpu =
        TensorView::vector(reinterpret_cast<std::byte*>(rows_.cache), ScalarType::kInt64, 2);
    on_gpu.device = rank_.gpu.id();
    cuda::copy_anywhere(on_gpu,
                        MutableTensorView::vector(reinterpret_cast<std::byte*>(counts.data()),
                                                  ScalarType::kInt64, 2));
    stats.bytes += slot_count_ * shape().row_stride_bytes;
    stats.cache_hits += counts[0];
    stats.cache_misses += counts[1];
    stats.spilled_bytes += rows_.rows * shape().row_stride_bytes;
  }

 private:
  void allocate_slots() {
    const int64_t count =
        std::max<int64_t>(layout_.slots - given_up_bytes_ / shape().row_stride_bytes, 0);
    if (count > 0) slots_ = rank_.gpu.allocate(count * shape().row_stride_bytes);
    slot_count_ = count;
  }

  // It keeps the counts of hits and misses.
  void start_empty(cuda::Stream& stream) const {
    const cuda::RowCacheHeader header{.addressing = CacheAddressing(layout_.sets),
                                      .slot_count = slot_count_,
                                      .log_entries = std::min(layout_.records, layout_.sets),
                                      .sets = reinterpret_cast<CacheSet*>(index_),
                                      .slots = slots_.get()};
    constexpr int64_t kKept = offsetof(cuda::RowCacheHeader, addressing);
    clear(index_, layout_.records_offset, stream);
    stream.upload(reinterpret_cast<std::byte*>(rows_.cache) + kKept,
                  reinterpret_cast<const std::byte*>(&header) + kKept, sizeof(header) - kKept);
  }

  const std::unique_ptr<ShardStore> on_host_;
  const cuda::ShardRows rows_;
  const CacheLayout layout_;
  std::byte* const index_;
  GpuRank& rank_;

  std::mutex resizing_;
  int64_t given_up_bytes_;
  Memory slots_;  // Dropping it waits for the GPU.
  std::atomic<int64_t> slot_count_ = 0;
};

}  // namespace

std::unique_ptr<ShardStore> make_host_store(const StoredShape& shape, const ResidentShard& part,
                                            GpuRank& rank, int64_t given_up_bytes) {
  return std::make_unique<HostStore>(shape, part, rank, given_up_bytes);
}

cuda::ShardRows gpu_rows_of(const ResidentShard& part) {
  return {.data = part.row_memory,
          .first_row = part.shard.row_offset,
          .rows = part.shard.rows,
          .cache = part.shard.storage.spills() ? reinterpret_cast<cuda::RowCacheHeader*>(
                                                     part.memory + part.cache.records_offset)
                                               : nullptr,
          .stride_bytes = static_cast<uint32_t>(part.layout.row_stride_bytes),
          .columns = static_cast<int32_t>(part.shard.columns)};
}

}  // namespace shardwright
