#include "shardwright/sharding/cuda/gpu_request.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "shardwright/core/digest.h"
#include "shardwright/core/error.h"

namespace shardwright {

GpuRequest::GpuRequest(const GpuSchedule& schedule, int home_rank, const GpuBatch& batch,
                       std::span<const MutableTensorView> matrices, cuda::Scratch& scratch)
    : home_rank_(home_rank), batch_(batch), bound_(batch.bound()), scratch_(scratch) {
  for (const OutputUse& output : schedule.outputs) {
    add_output(output, matrices[output.matrix].slice_columns(output.first_column, output.dim));
  }
  if (!routes_.empty() && scratch.stream().is_capturing()) {
    refuse(
        "a call that needs other ranks cannot be captured in a CUDA graph, because the size of its "
        "messages depends on the batch; rank {} has a shard that rank {} lacks",
        routes_.front().shard->rank, home_rank);
  }
  std::ranges::stable_sort(routes_, {}, [](const GpuRoute& route) { return route.shard->rank; });
  const bool gathers = std::ranges::any_of(schedule.outputs, &OutputUse::is_gathered);
  count_ids(routes_, checks_, batch, scratch, gathers ? &digest_ : nullptr);
  if (!gathers) return;
  Digest digest = Digest().add(digest_);
  for (const GpuRoute& route : routes_) {
    const ShardKey& key = route.shard->key;
    digest.add(key.table).add(key.feature).add(key.shard).add(key.reply_type);
    digest.add(route.bags).add(route.ids);
  }
  digest_ = digest.value();
}

void GpuRequest::add_output(const OutputUse& output, MutableTensorView out) {
  const auto is_home = [&](const ShardUse& shard) { return output.is_at(shard, home_rank_); };
  const std::span<const ShardUse> shards = output.shards_for(home_rank_);
  const bool is_pooled = output.pooling != Pooling::kNone;
  const bool sums = output.combine == Combine::kSums;

  // If a key has no fewer bags than samples, looking up each sample's is less work than copying.
  const bool by_sample = bound_.is_expanded(output.feature) && is_pooled && !sums &&
                         bound_.range_of(output.feature).bags >= bound_.samples() &&
                         std::ranges::all_of(shards, is_home);
  if (bound_.is_expanded(output.feature) && !by_sample) out = expand_into(output, out);

  // A lookup that meets every bag once checks them on its way.
  int32_t unchecked = output.checked_output;
  const size_t first_part = parts_.size();
  for (const ShardUse& shard : shards) {
    if (!is_home(shard)) {
      if (sums) {
        add_route(output, shard, 0, bound_.range_of(output.feature).bags);
      } else {
        add_remote_share(output, &shard - output.shards.data(), out);
      }
      continue;
    }
    cuda::LookupTask task = lookup_in_place(output, shard);
    task.rows = out.rows();
    task.out = cuda::Matrix::of(sums ? scratch_.matrix(ScalarType::kFloat32, out.rows(), output.dim)
                                     : out.slice_columns(shard.first_column, shard.columns()));
    if (by_sample) task.bag_of_row = batch_.bag_of_sample(output.feature);
    if (is_pooled && !by_sample) task.output = std::exchange(unchecked, cuda::kUnchecked);
    if (sums) parts_.push_back({.at_home = task.out});
    lookups_.add(task, is_pooled ? batch_.ids_per_bag(output) : 1);
  }
  if (unchecked != cuda::kUnchecked) add_check(output);
  if (!sums) return;
  const bool is_mean = output.pooling == Pooling::kMean;
  assemblies_.push_back({{.part_count = std::ssize(shards),
                          .rows = out.rows(),
                          .columns = output.dim,
                          .mean_offsets = is_mean ? batch_.offsets_of(output.feature) : nullptr,
                          .out = cuda::Matrix::of(out)},
                         first_part});
}

// Returns the matrix, with a row for each bag or id of the key, from which `out` will be filled.
MutableTensorView GpuRequest::expand_into(const OutputUse& output, const MutableTensorView& out) {
  const KeyRange& range = bound_.range_of(output.feature);
  const bool is_sequence = output.pooling == Pooling::kNone;
  const MutableTensorView from =
      scratch_.matrix(out.type, is_sequence ? range.ids : range.bags, output.dim);
  cuda::ExpandTask task{.from = cuda::Matrix::of(from),
                        .out = cuda::Matrix::of(out),
                        .rows = out.rows(),
                        .columns = output.dim,
                        .bag_of_sample = batch_.bag_of_sample(output.feature),
                        .samples = bound_.samples(),
                        .bags = range.bags};
  if (is_sequence) {
    const Tensor lengths = bound_.sequence_lengths(output.matrix);
    std::vector<int64_t> offsets(task.samples + 1);
    std::inclusive_scan(lengths.view.as<int64_t>(), lengths.view.as<int64_t>() + task.samples,
                        offsets.begin() + 1);
    task.bag_offsets = batch_.offsets_of(output.feature);
    task.sample_offsets = scratch_.upload(offsets);
  }
  expansions_.add(task);
  return from;
}

cuda::LookupTask GpuRequest::lookup_in_place(const OutputUse& output, const ShardUse& shard) const {
  const KeyRange& range = bound_.range_of(output.feature);
  cuda::LookupTask task = shard.task;
  if (shard.is_sequence) {
    task.ids = batch_.ids(range.first_id);
    task.bags = range.ids;
    task.shares_out = output.combine == Combine::kRows;
  } else {
    task.ids = batch_.ids();
    task.offsets = batch_.offsets_of(output.feature);
    task.bags = range.bags;
  }
  if (shard.uses_batch_weights) task.weights = batch_.weights();
  return task;
}

void GpuRequest::add_route(const OutputUse& output, const ShardUse& shard, int64_t first_bag,
                           int64_t bags) {
  routes_.push_back({{&shard, bags},
                     batch_.offsets_of(output.feature, first_bag),
                     shard.is_sequence && output.combine != Combine::kSums});
  parts_.push_back({&shard});
}

// For a shard whose reply is final, and only has to be put in its place.
void GpuRequest::add_remote_share(const OutputUse& output, size_t shard,
                                  const MutableTensorView& out) {
  const ShardUse& use = output.shards[shard];
  const KeyRange& range = bound_.range_of(output.feature);
  int64_t first_bag = 0;
  int64_t bags = range.bags;
  if (output.combine == Combine::kReplicas) {
    const auto replica = static_cast<int64_t>(shard);
    first_bag = even_cut(range.bags, std::ssize(output.shards), replica);
    bags = even_cut(range.bags, std::ssize(output.shards), replica + 1) - first_bag;
  }
  const MutableTensorView rows = use.is_sequence ? out : out.slice_rows(first_bag, bags);
  assemblies_.push_back(
      {{.part_count = 1,
        .columns = use.columns(),
        .first_origin = range.first_id,
        .out = cuda::Matrix::of(rows.slice_columns(use.first_column, use.columns()))},
       parts_.size()});
  add_route(output, use, first_bag, bags);
}

void GpuRequest::add_check(const OutputUse& output) {
  const ShardUse& any = output.shards.front();
  cuda::CountTask check{.selection = any.selection, .output = output.checked_output};
  check.selection.offsets = batch_.offsets_of(output.feature);
  check.selection.bags = bound_.range_of(output.feature).bags;
  if (any.task.position_count > 0) check.longest_bag = any.task.position_count;
  checks_.push_back(check);
}

void GpuRequest::finish() {
  if (!assemblies_.empty()) {
    std::unordered_map<const ShardUse*, const GpuRoute*> route_to;
    for (const GpuRoute& route : routes_) route_to[route.shard] = &route;
    std::vector<cuda::Matrix> matrices;
    matrices.reserve(parts_.size());
    for (const Part& part : parts_) {
      const GpuRoute* route = part.routed == nullptr ? nullptr : route_to[part.routed];
      matrices.push_back(route == nullptr ? part.at_home
                                          : cuda::Matrix::of(route->reply_at(route->reply)));
    }
    const cuda::Matrix* parts = scratch_.upload(matrices);
    cuda::TaskList<cuda::AssembleTask> tasks;
    for (auto [task, first_part] : assemblies_) {
      task.parts = parts + first_part;
      if (const ShardUse* shard = parts_[first_part].routed) {
        task.rows = route_to[shard]->reply_rows();
        task.origins = route_to[shard]->origins;
      }
      tasks.add(task);
    }
    scratch_.stream().launch(cuda::AssembleKernel{tasks.upload(scratch_)});
  }
  scratch_.stream().launch(cuda::ExpandKernel{expansions_.upload(scratch_)});
}

}  // namespace shardwright
