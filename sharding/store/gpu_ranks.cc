#include "shardwright/sharding/store/gpu_ranks.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include <fmt/ranges.h>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

std::array<std::optional<TensorView>, 5> tensors_of(const Batch& batch) {
  return {batch.values, batch.lengths, batch.offsets, batch.weights, batch.inverse_indices};
}

}  // namespace

std::optional<int> named_gpu(const GpuOptions& options, int rank, int world_size) {
  const std::vector<int>& indices = options.indices;
  if (indices.empty()) return std::nullopt;
  if (indices.size() == 1) return indices.front();
  if (std::ssize(indices) == world_size) return indices[rank];
  refuse("{} are named for {}; name one for each, or one for all",
         counted(std::ssize(indices), "GPU"), counted(world_size, "rank"));
}

std::optional<int> gpu_of(const Batch& batch) {
  for (const std::optional<TensorView>& view : tensors_of(batch)) {
    if (view && view->device.type != DeviceType::kCpu) return view->device.index;
  }
  return std::nullopt;
}

GpuRank::GpuRank(int rank_number, cuda::Gpu& rank_gpu, int64_t planned_buffer_bytes)
    : number(rank_number),
      gpu(rank_gpu),
      stream(gpu.new_stream()),
      buffer_bytes(std::max(planned_buffer_bytes, gpu.granule_bytes())),
      message_buffers(gpu),
      fault_records(*stream),
      deferred_faults(gpu.allocate(sizeof(cuda::Faults))),
      reloads_on_gpu(gpu.allocate(sizeof(reloads))) {
  clear_deferred_faults();
  set_reloads(0);
}

cuda::ReloadGuard GpuRank::guard_for(bool is_captured) const {
  if (!is_captured) return {};
  return {reinterpret_cast<const uint64_t*>(reloads_on_gpu.get()), reloads};
}

// Only a single bag that is larger than the planned buffers makes it grow.
std::byte* GpuRank::service_buffer(int64_t bytes) {
  constexpr int64_t kAlignmentBytes = 32;  // Of the message's two blocks.
  if (bytes > service_bytes_) {
    const int64_t size = std::max(bytes, buffer_bytes + kAlignmentBytes);
    service_bytes_ = 0;
    service_buffer_.reset();
    service_buffer_ = gpu.allocate(size);
    service_bytes_ = size;
  }
  return service_buffer_.get();
}

void GpuRank::set_reloads(uint64_t count) {
  reloads = count;
  stream->upload(reloads_on_gpu.get(), reinterpret_cast<const std::byte*>(&count), sizeof(count));
  stream->synchronize();
}

void GpuRank::clear_deferred_faults() {
  counted_bad_ids = 0;
  const cuda::Faults none;
  stream->upload(deferred_faults.get(), reinterpret_cast<const std::byte*>(&none), sizeof(none));
  stream->synchronize();
}

GpuRanks::GpuRanks(std::span<const Footprint> footprints, const GpuOptions& options,
                   std::optional<int> only_rank, int max_in_flight)
    : calls_in_flight_(max_in_flight) {
  const auto world_size = static_cast<int>(footprints.size());
  if (const int count = cuda::gpu_count();
      options.indices.empty() && count > 0 && count < world_size) {
    fail(ErrorKind::kUnavailable,
         "the plan has {}, but this process sees {}; ranks can share one if you name their GPUs",
         counted(world_size, "rank"), counted(count, "GPU"));
  }
  std::map<int, int64_t> table_bytes;
  for (int rank = only_rank.value_or(0); rank <= only_rank.value_or(world_size - 1); ++rank) {
    const int index = named_gpu(options, rank, world_size).value_or(rank);
    ranks_.emplace_back(rank, cuda::open_gpu(index), footprints[rank].buffer_bytes);
    table_bytes[index] = saturating_add(table_bytes[index], footprints[rank].table_bytes);
  }
  std::vector<cuda::Gpu*> gpus;
  for (const auto& [index, bytes] : table_bytes) {
    cuda::Gpu& gpu = *gpus.emplace_back(&cuda::open_gpu(index));
    if (const int64_t available = gpu.available_bytes(); bytes > available) {
      fail(ErrorKind::kUnavailable, "the model's shards need {} on cuda:{}, which has {} available",
           format_bytes(bytes), index, format_bytes(available));
    }
  }
  cuda::connect_peers(gpus);
}

void GpuRanks::synchronize() {
  for (const GpuRank& rank : ranks_) rank.gpu.synchronize();
}

void GpuRanks::take_over_from(GpuRanks& old) {
  old.synchronize();
  // A replay that starts later sees the new count. Freeing the shards waits for any other.
  for (GpuRank& rank : old.ranks_) rank.set_reloads(rank.reloads + 1);
  for (GpuRank& rank : ranks_) {
    GpuRank& before = old.at(rank.number);
    rank.deferred_faults.swap(before.deferred_faults);
    rank.reloads_on_gpu.swap(before.reloads_on_gpu);
    rank.counted_bad_ids = before.counted_bad_ids;
    rank.reloads = before.reloads;
  }
}

GpuRank& GpuRanks::home_of(const Batch& batch) {
  const std::optional<int> gpu = gpu_of(batch);
  for (const std::optional<TensorView>& view : tensors_of(batch)) {
    if (!view || view->device.type == DeviceType::kCpu || view->device.index == gpu) continue;
    refuse("the batch has tensors on cuda:{} and on cuda:{}; it may use only one GPU", *gpu,
           view->device.index);
  }
  std::set<int> others;
  for (GpuRank& rank : ranks_) {
    if (!gpu || rank.gpu.id().index == *gpu) return rank;
    others.insert(rank.gpu.id().index);
  }
  refuse("the batch is on cuda:{}, but must be on the cpu or where the model is: cuda:{}", *gpu,
         fmt::join(others, ", cuda:"));
}

}  // namespace shardwright
