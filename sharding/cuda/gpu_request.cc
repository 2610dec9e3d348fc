#include "shardwright/sharding/cuda/gpu_request.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shardwright {

GpuRequest::GpuRequest(const LookupPlan& plan, const ResidentTasks& tasks, const GpuBatch& batch,
                       std::span<const MutableTensorView> matrices, cuda::Scratch& scratch)
    : tasks_(tasks),
      batch_(batch),
      bound_(batch.bound()),
      scratch_(scratch),
      lookups_(tasks.caches()) {
  for (const OutputLookup& output : plan.outputs) {
    if (output.config().id_map) {
      maps_of_feature_.resize(plan.features.size());
      map_ids(output);
    }
    bool is_checked = false;
    for (const Destination& to : output.destinations) {
      add_destination(output, to.matrix,
                      matrices[to.matrix].slice_columns(to.column, output.config().embedding_dim),
                      is_checked);
    }
    if (is_checked) continue;
    checks_.push_back({.selection = {.offsets = batch.offsets_of(output.feature),
                                     .bags = bound_.range_of(output.feature).bags,
                                     .id_count = output.table->ids.id_count},
                       .longest_bag = output.longest_bag,
                       .output = static_cast<int32_t>(output.output)});
  }
}

void GpuRequest::add_destination(const OutputLookup& output, size_t matrix, MutableTensorView out,
                                 bool& is_checked) {
  const KeyRange& range = bound_.range_of(output.feature);
  const bool is_pooled = !output.routing().is_sequence();
  const bool sums = output.routing().combine == Combine::kSum;

  // If a key has no fewer bags than samples, looking up each sample's is less work than copying.
  const bool by_sample = bound_.is_expanded(output.feature) && is_pooled && !sums &&
                         range.bags >= bound_.samples() &&
                         std::ranges::all_of(output.routes, &ShardRoute::is_in_place);
  if (bound_.is_expanded(output.feature) && !by_sample) out = expand_into(output, matrix, out);

  const size_t first_part = parts_.size();
  for (const ShardRoute& route : output.routes) {
    const MutableTensorView columns =
        out.slice_columns(route.set().column_offset, route.set().columns);
    if (!route.is_in_place) {
      parts_.push_back({&route});
      if (sums) continue;
      const int64_t first_bag = is_pooled ? route.first_bag_of(range.bags) : 0;
      assemblies_.push_back(
          {{.part_count = 1,
            .columns = columns.columns(),
            .first_origin = range.first_id,
            .out = cuda::Matrix::of(columns.slice_rows(first_bag, out.rows() - first_bag))},
           parts_.size() - 1});
      continue;
    }
    cuda::LookupTask task = lookup_in_place(route);
    task.rows = out.rows();
    task.out = cuda::Matrix::of(
        sums ? scratch_.matrix(ScalarType::kFloat32, out.rows(), out.columns()) : columns);
    if (by_sample) task.bag_of_row = batch_.bag_of_sample(output.feature);
    // A lookup that meets every bag once checks them on its way.
    if (is_pooled && !by_sample && !output.config().id_map && !std::exchange(is_checked, true)) {
      task.output = static_cast<int32_t>(output.output);
    }
    if (sums) parts_.push_back({.at_home = task.out});
    lookups_.add(task, is_pooled ? batch_.ids_per_bag(output) : 1);
  }
  if (!sums) return;
  const bool is_mean = output.config().pooling == Pooling::kMean;
  assemblies_.push_back({{.part_count = std::ssize(output.routes),
                          .rows = out.rows(),
                          .columns = out.columns(),
                          .mean_offsets = is_mean ? batch_.offsets_of(output.feature) : nullptr,
                          .out = cuda::Matrix::of(out)},
                         first_part});
}

// Returns the matrix, with a row for each bag or id of the key, from which `out` will be filled.
MutableTensorView GpuRequest::expand_into(const OutputLookup& output, size_t matrix,
                                          const MutableTensorView& out) {
  const KeyRange& range = bound_.range_of(output.feature);
  const bool is_sequence = output.routing().is_sequence();
  const MutableTensorView from =
      scratch_.matrix(out.type, is_sequence ? range.ids : range.bags, out.columns());
  cuda::ExpandTask task{.from = cuda::Matrix::of(from),
                        .out = cuda::Matrix::of(out),
                        .rows = out.rows(),
                        .columns = out.columns(),
                        .bag_of_sample = batch_.bag_of_sample(output.feature),
                        .samples = bound_.samples(),
                        .bags = range.bags};
  if (is_sequence) {
    const Tensor lengths = bound_.sequence_lengths(matrix);
    std::vector<int64_t> offsets(task.samples + 1);
    std::inclusive_scan(lengths.view.as<int64_t>(), lengths.view.as<int64_t>() + task.samples,
                        offsets.begin() + 1);
    task.bag_offsets = batch_.offsets_of(output.feature);
    task.sample_offsets = scratch_.upload(offsets);
  }
  expansions_.add(task);
  return from;
}

// Once for all the output's shards on the home.
void GpuRequest::map_ids(const OutputLookup& output) {
  const auto first = std::ranges::find_if(output.routes, &ShardRoute::is_in_place);
  if (first == output.routes.end()) return;
  const size_t use = maps_of_feature_[output.feature]++;
  if (use == mapped_.size()) mapped_.push_back(scratch_.array<int64_t>(batch_.id_count()));
  const int64_t bags = bound_.range_of(output.feature).bags;
  mappings_.add({.index = tasks_.id_index(first->key),
                 .ids = batch_.ids(),
                 .offsets = batch_.offsets_of(output.feature),
                 .bags = bags,
                 .rows = mapped_[use],
                 .thread_count = static_cast<int64_t>(static_cast<double>(bags) *
                                                      std::max(batch_.ids_per_bag(output), 1.0)),
                 .counts_misses = std::ranges::any_of(output.routes, [](const ShardRoute& route) {
                   return route.is_in_place && route.set().counts_misses;
                 })});
}

cuda::LookupTask GpuRequest::lookup_in_place(const ShardRoute& route) const {
  const KeyRange& range = bound_.range_of(route.feature);
  cuda::LookupTask task = tasks_.at(route.key);
  if (route.routing.is_sequence()) {
    task.ids = batch_.ids(range.first_id);
    task.bags = range.ids;
    task.shares_out = route.routing.combine == Combine::kScatter;
  } else {
    task.ids = batch_.ids();
    task.offsets = batch_.offsets_of(route.feature);
    task.bags = range.bags;
  }
  if (route.table->table.config->id_map) {
    const int64_t* const rows = mapped_[maps_of_feature_[route.feature] - 1];
    task.ids = cuda::Indices::of(rows + (route.routing.is_sequence() ? range.first_id : 0));
  }
  if (route.routing.has_weights) task.weights = batch_.weights();
  return task;
}

void GpuRequest::finish(const GpuInputDist& sent) {
  if (!assemblies_.empty()) {
    std::vector<cuda::Matrix> matrices;
    matrices.reserve(parts_.size());
    for (const Part& part : parts_) {
      matrices.push_back(part.route == nullptr ? part.at_home
                                               : cuda::Matrix::of(sent.response(*part.route)));
    }
    const cuda::Matrix* parts = scratch_.upload(matrices);
    cuda::TaskList<cuda::AssembleTask> tasks;
    for (auto [task, first_part] : assemblies_) {
      task.parts = parts + first_part;
      if (const ShardRoute* route = parts_[first_part].route) {
        task.rows = sent.response(*route).rows();
        task.origins = sent.origins(*route);
      }
      tasks.add(task);
    }
    scratch_.stream().launch(cuda::AssembleKernel{tasks.upload(scratch_)});
  }
  scratch_.stream().launch(cuda::ExpandKernel{expansions_.upload(scratch_)});
}

}  // namespace shardwright
