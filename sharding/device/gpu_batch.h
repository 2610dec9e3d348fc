// A batch made ready for kernels, wherever its tensors lie.
//
// The host checks what it can see without waiting: types, sizes and keys, and lengths that lie in
// its own memory. Kernels check the rest as they go, and only record that something was wrong. To
// say what, the batch is fetched and put through the CPU's checks, so the errors are the same.

#pragma once

#include <cstdint>
#include <vector>

#include "shardwright/quant/cuda/scratch.h"
#include "shardwright/sharding/bound_batch.h"
#include "shardwright/sharding/device/gpu_schedule.h"

namespace shardwright {

// For one call. Its arguments must outlive it.
class GpuBatch {
 public:
  // Binds the batch. The size of a sequence output depends on the lengths, so if there is one this
  // waits for the stream to fetch them.
  GpuBatch(const GpuSchedule& schedule, const Batch& batch, cuda::Stream& stream);

  // Each key's ids are known only if the schedule has a sequence.
  const BoundBatch& bound() const { return bound_; }

  // Queues the copies from the host, and the kernels that check the shape. Only then are the rest
  // of use.
  void stage(cuda::Scratch& scratch, cuda::Faults* faults);

  cuda::Faults* faults() const { return faults_; }
  int64_t id_count() const { return batch_.values.rows(); }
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
  BoundBatch bound_;
  std::vector<Memory> copies_;

  cuda::Faults* faults_ = nullptr;
  TensorView ids_;
  TensorView inverse_indices_;
  cuda::Floats weights_;
  const int64_t* offsets_ = nullptr;
};

}  // namespace shardwright
