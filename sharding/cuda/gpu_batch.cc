#include "shardwright/sharding/cuda/gpu_batch.h"

#include <algorithm>

#include "shardwright/core/error.h"
#include "shardwright/quant/cuda/transfer.h"

namespace shardwright {
namespace {

bool is_on_host(const std::optional<TensorView>& view) {
  return view && view->device.type == DeviceType::kCpu;
}

bool is_on_gpu(const std::optional<TensorView>& view) { return view && !is_on_host(view); }

// A copy whose lengths, offsets and inverse indices are on the host. Its ids are too if asked for.
// What is left on the GPU is labelled as the host's, for checks that look only at its size.
Batch fetch(const Batch& batch, bool with_ids, cuda::Stream& stream) {
  Batch copy = batch;
  for (std::optional<TensorView>* view : {&copy.lengths, &copy.offsets, &copy.inverse_indices}) {
    if (is_on_gpu(*view)) *view = copy.own(cuda::copy_to_host(**view, stream));
  }
  if (with_ids && is_on_gpu(copy.values)) {
    copy.values = copy.own(cuda::copy_to_host(copy.values, stream));
  }
  copy.values.device = {};
  if (copy.weights) copy.weights->device = {};
  return copy;
}

void check_capture(const LookupPlan& plan, const Batch& batch) {
  if (plan.has_sequence) {
    refuse(
        "a sequence output cannot be captured in a CUDA graph, because its size depends on the "
        "batch's lengths; select the pooled outputs");
  }
  if (std::ranges::any_of(
          std::initializer_list{std::optional(batch.values), batch.lengths, batch.offsets,
                                batch.weights, batch.inverse_indices},
          is_on_host)) {
    refuse(
        "a CUDA graph would replay the batch as it is now, unless all its tensors are on the GPU");
  }
}

}  // namespace

GpuBatch::GpuBatch(const LookupPlan& plan, const Batch& batch, BoundBatch& bound,
                   cuda::Stream& stream)
    : batch_(batch), stream_(stream), bound_(bound) {
  if (stream.is_capturing()) check_capture(plan, batch);
  bound_.bind_outline(batch);
  if (plan.has_sequence ||
      !(is_on_gpu(batch.lengths) || is_on_gpu(batch.offsets) || is_on_gpu(batch.inverse_indices))) {
    fetched_ = fetch(batch, false, stream);
    bound_.bind(fetched_);
    return;
  }
  double bags = 0;
  double stated_ids = 0;
  for (const OutputLookup& output : plan.outputs) {
    const auto own = static_cast<double>(bound_.range_of(output.feature).bags);
    bags += own;
    stated_ids += own * output.config().pooling_factors[output.table_feature];
  }
  if (stated_ids == 0) return;
  ids_per_stated_id_ =
      static_cast<double>(id_count()) / static_cast<double>(bag_count()) * bags / stated_ids;
}

double GpuBatch::ids_per_bag(const OutputLookup& output) const {
  if (!is_measured())
    return output.config().pooling_factors[output.table_feature] * ids_per_stated_id_;
  const KeyRange& range = bound_.range_of(output.feature);
  return static_cast<double>(range.ids) / static_cast<double>(std::max<int64_t>(range.bags, 1));
}

TensorView GpuBatch::on_gpu(const TensorView& view) {
  if (is_on_gpu(view)) return view;
  const Tensor copy = cuda::copy_to_gpu(view, stream_);
  copies_.push_back(copy.memory);
  return copy.view;
}

void GpuBatch::copy_to_gpu(cuda::Faults* faults) {
  faults_ = faults;
  ids_ = on_gpu(batch_.values);
  if (batch_.weights) weights_ = cuda::Floats::of(on_gpu(*batch_.weights));
  sizes_ = {.has_lengths = batch_.lengths.has_value(),
            .has_offsets = batch_.offsets.has_value(),
            .bags = bag_count(),
            .ids = id_count()};
  if (batch_.lengths) sizes_.lengths = cuda::Indices::of(on_gpu(*batch_.lengths));
  if (batch_.offsets) sizes_.offsets = cuda::Indices::of(on_gpu(*batch_.offsets));
}

void GpuBatch::scan(cuda::Scratch& scratch) {
  offsets_ = cuda::scan({.sizes = sizes_, .faults = faults_}, scratch);
  if (batch_.inverse_indices) inverse_indices_ = on_gpu(*batch_.inverse_indices);
  if (is_on_gpu(batch_.inverse_indices)) check_inverse_indices(scratch);
}

void GpuBatch::check_inverse_indices(cuda::Scratch& scratch) {
  std::vector<int64_t> bags;
  for (const KeyRange& range : bound_.shape().keys) bags.push_back(range.bags);
  stream_.launch(cuda::CheckInverseKernel{
      .first_key = cuda::Indices::of(inverse_indices_.row(0)),
      .key_step_bytes = inverse_indices_.strides[0] * element_bytes(inverse_indices_.type),
      .bags_of_key = scratch.upload(bags),
      .keys = inverse_indices_.rows(),
      .samples = inverse_indices_.columns(),
      .faults = faults_});
}

cuda::Indices GpuBatch::ids(int64_t first) const {
  return cuda::Indices::of(ids_.slice_rows(first, id_count() - first));
}

cuda::Indices GpuBatch::bag_of_sample(size_t feature) const {
  return cuda::Indices::of(inverse_indices_.row(static_cast<int64_t>(bound_.key_of(feature))));
}

void GpuBatch::fetch_whole() {
  fetched_ = fetch(batch_, true, stream_);
  bound_.bind(fetched_);
}

void GpuBatch::refuse_faults() {
  fetch_whole();
  bound_.refuse_bad_id();
}

}  // namespace shardwright
