#include "shardwright/sharding/cuda/small_call.h"

#include <algorithm>
#include <utility>

#include "shardwright/quant/cuda/lookups.h"

namespace shardwright {

SmallCalls::SmallCalls(const LookupPlan& plan, const GpuRank& home)
    : resident_tasks_(home.tasks->on_gpu()) {
  if (plan.has_sequence || !plan.sent.empty()) return;
  std::vector<Lookup> lookups;
  int64_t most_blocks = 0;
  for (const OutputLookup& output : plan.outputs) {
    if (output.routing().combine != Combine::kPlace || output.config().id_map) return;
    auto unchecked = static_cast<int32_t>(output.output);
    for (const Destination& to : output.destinations) {
      for (const ShardRoute& route : output.routes) {
        if (home.tasks->at(route.key).shard.cache != nullptr) return;
        lookups.push_back({&output, &route, to, home.tasks->index_of(route.key),
                           std::exchange(unchecked, cuda::kUnchecked)});
        most_blocks += cuda::Tiling::blocks(cuda::SmallCall::kMostBags, 1,
                                            static_cast<int>(route.routing.columns));
      }
    }
  }
  if (lookups.size() <= cuda::SmallCallKernel::kMostTasks && std::in_range<int32_t>(most_blocks)) {
    lookups_ = std::move(lookups);
  }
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
  for (const auto& [output, route, to, resident, checked_output] : lookups_) {
    const KeyRange& range = batch.bound().range_of(output->feature);
    if (range.bags == 0) continue;
    const auto columns = static_cast<int>(route->routing.columns);
    const int bags_per_block = cuda::bags_per_block(columns, batch.ids_per_bag(*output));
    const cuda::Matrix out = cuda::Matrix::of(
        matrices[to.matrix].slice_columns(to.column + route->set().column_offset, columns));
    tasks.push_back({.out = out.data,
                     .out_row_bytes = static_cast<int32_t>(out.row_bytes),
                     .resident = resident,
                     .output = checked_output,
                     .first_block = static_cast<int32_t>(blocks),
                     .first_bag = static_cast<uint16_t>(range.first_bag),
                     .bags = static_cast<uint16_t>(range.bags),
                     .bags_per_block = static_cast<uint8_t>(bags_per_block),
                     .uses_batch_weights = route->routing.has_weights,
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
