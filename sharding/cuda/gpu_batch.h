// A batch made ready for kernels, wherever its tensors lie.
//
// The host checks what it can see without waiting: types, sizes and keys, and lengths that lie in
// its own memory. Kernels check the rest as they go, and only record that something was wrong. To
// say what, the batch is fetched and put through the CPU's checks, so the errors are the same.

#pragma once

#include <cstdint>
#include <vector>

#include "shardwright/quant/cuda/scratch.h"
#include "shardwright/sharding/lookup/bound_batch.h"

namespace shardwright {

// For one call. Its arguments must outlive it.
class GpuBatch {
 public:
  // Binds the batch to `bound`, which is of the same plan. The size of a sequence output
  // depends on the lengths, so if there is one this waits for the stream to fetch them.
  GpuBatch(const LookupPlan& plan, const Batch& batch, BoundBatch& bound, cuda::Stream& stream);

  // Each key's ids are known only if the plan has a sequence.
  const BoundBatch& bound() const { return bound_; }

  int64_t bag_count() const {
    return batch_.lengths ? batch_.lengths->rows() : batch_.offsets->rows() - 1;
  }
  int64_t id_count() const { return batch_.values.rows(); }
  // Exact if is_measured(). Otherwise the config's pooling factor, scaled to the batch's mean.
  double ids_per_bag(const OutputLookup& output) const;

  // Queues the copies from the host. Only then are the rest of use.
  void copy_to_gpu(cuda::Faults* faults);
  // Queues the kernels that check the shape. offsets_of() and bag_of_sample() need that too.
  void scan(cuda::Scratch& scratch);

  cuda::Faults* faults() const { return faults_; }
  const cuda::BagSizes& sizes() const { return sizes_; }
  cuda::Indices ids(int64_t first = 0) const;
  cuda::Floats weights() const { return weights_; }
  // Into ids(), from one of the feature's bags.
  const int64_t* offsets_of(size_t feature, int64_t bag = 0) const {
    return offsets_ + bound_.range_of(feature).first_bag + bag;
  }
  cuda::Indices bag_of_sample(size_t feature) const;

  // Whether bound() knows each key's ids.
  bool is_measured() const { return !fetched_.keys.empty(); }
  // Binds a copy on the host, ids and all.
  void fetch_whole();

  // Throws the error for faults that the kernels found.
  [[noreturn]] void refuse_faults();

 private:
  TensorView on_gpu(const TensorView& view);
  void check_inverse_indices(cuda::Scratch& scratch);

  const Batch& batch_;
  cuda::Stream& stream_;
  Batch fetched_;
  BoundBatch& bound_;
  double ids_per_stated_id_ = 1;
  std::vector<Memory> copies_;

  cuda::Faults* faults_ = nullptr;
  TensorView ids_;
  TensorView inverse_indices_;
  cuda::Floats weights_;
  cuda::BagSizes sizes_;
  const int64_t* offsets_ = nullptr;
};

}  // namespace shardwright
