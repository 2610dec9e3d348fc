#include "shardwright/sharding/cuda/small_call.h"

#include <algorithm>
#include <utility>

#include "shardwright/quant/cuda/lookups.h"

namespace shardwright {

SmallCalls::SmallCalls(const GpuSchedule& schedule, GpuRank& home) {
  std::vector<Lookup> lookups;
  for (const OutputUse& output : schedule.outputs) {
    if (output.pooling == Pooling::kNone || output.combine == Combine::kSums) return;
    int32_t unchecked = output.checked_output;
    for (const ShardUse& shard : output.shards_for(home.number)) {
      if (!output.is_at(shard, home.number)) return;
      lookups.push_back({&output, &shard, 0, std::exchange(unchecked, cuda::kUnchecked)});
    }
  }
  if (lookups.empty() || lookups.size() > cuda::SmallCallKernel::kMostTasks) return;
  int64_t most_blocks = 0;
  for (const Lookup& lookup : lookups) {
    most_blocks +=
        cuda::Tiling::blocks(cuda::SmallCall::kMostBags, 1, lookup.shard->task.shard.columns);
  }
  if (!std::in_range<int32_t>(most_blocks)) return;
  const ResidentTasks& resident = home.resident_tasks(*schedule.base.weights);
  for (Lookup& lookup : lookups) lookup.resident = resident.index_of(lookup.shard->key);
  resident_tasks_ = resident.on_gpu();
  lookups_ = std::move(lookups);
}

bool SmallCalls::can_take(const GpuBatch& batch,
                          std::span<const MutableTensorView> matrices) const {
  const auto is_ordinary = [](const MutableTensorView& view) {
    return view.strides[1] == 1 &&
           std::in_range<int32_t>(view.strides[0] * element_bytes(view.type));
  };
  return !lookups_.empty() && !batch.bound().batch().inverse_indices &&
         cuda::is_small_call(batch.bag_count()) && std::ranges::all_of(matrices, is_ordinary);
}

void SmallCalls::launch(const GpuBatch& batch, std::span<const MutableTensorView> matrices,
                        cuda::ReloadGuard guard, cuda::Stream& stream) const {
  std::vector<cuda::SmallTask> tasks;
  tasks.reserve(lookups_.size());
  int64_t blocks = 0;
  for (const auto& [output, shard, resident, checked_output] : lookups_) {
    const KeyRange& range = batch.bound().range_of(output->feature);
    if (range.bags == 0) continue;
    const int columns = shard->task.shard.columns;
    const int bags_per_block = cuda::bags_per_block(columns, batch.ids_per_bag(*output));
    const cuda::Matrix out = cuda::Matrix::of(matrices[output->matrix].slice_columns(
        output->first_column + shard->first_column, columns));
    tasks.push_back({.out = out.data,
                     .out_row_bytes = static_cast<int32_t>(out.row_bytes),
                     .resident = resident,
                     .output = checked_output,
                     .first_block = static_cast<int32_t>(blocks),
                     .first_bag = static_cast<uint16_t>(range.first_bag),
                     .bags = static_cast<uint16_t>(range.bags),
                     .bags_per_block = static_cast<uint8_t>(bags_per_block),
                     .uses_batch_weights = shard->uses_batch_weights,
                     .has_aligned_quads = out.has_aligned_quads});
    blocks += cuda::Tiling::blocks(range.bags, bags_per_block, columns);
  }
  stream.launch(cuda::SmallCallKernel{{.resident_tasks = resident_tasks_,
                                       .sizes = batch.sizes(),
                                       .ids = batch.ids(),
                                       .weights = batch.weights(),
                                       .output_type = matrices.front().type,
                                       .faults = batch.faults(),
                                       .guard = guard,
                                       .task_count = static_cast<int32_t>(tasks.size()),
                                       .task_blocks = static_cast<int32_t>(blocks)},
                                      tasks.data()});
}

}  // namespace shardwright
