// The part of a call that runs on its home rank, which has the batch and the outputs: the in-place
// lookups and output_dist. On one GPU that is the whole call.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/quant/cuda/lookups.h"
#include "shardwright/sharding/cuda/input_dist.h"
#include "shardwright/sharding/store/resident_tasks.h"

namespace shardwright {

// For one call. Its arguments must outlive it.
class GpuRequest {
 public:
  // `batch` has been scanned in `scratch`. `matrices` have the right sizes, and any strides.
  GpuRequest(const LookupPlan& plan, const ResidentTasks& tasks, const GpuBatch& batch,
             std::span<const MutableTensorView> matrices, cuda::Scratch& scratch);

  // For the outputs whose ids no lookup here checks.
  std::span<const cuda::CountTask> checks() const { return checks_; }

  void look_up_in_place(cuda::ReloadGuard guard) {
    scratch_.stream().launch(
        cuda::MapIdsKernel{mappings_.upload(scratch_), batch_.faults(), guard});
    lookups_.launch(scratch_, batch_.faults(), guard);
  }
  // Assembles the responses, and expands shared bags.
  void finish(const GpuInputDist& sent);

 private:
  // A term of a result: a route's response, or else a matrix that the home fills.
  struct Part {
    const ShardRoute* route = nullptr;
    cuda::Matrix at_home;
  };
  struct Assembly {
    cuda::AssembleTask task;
    size_t first_part = 0;
  };

  void add_destination(const OutputLookup& output, size_t matrix, MutableTensorView out,
                       bool& is_checked);
  MutableTensorView expand_into(const OutputLookup& output, size_t matrix,
                                const MutableTensorView& out);
  void map_ids(const OutputLookup& output);
  cuda::LookupTask lookup_in_place(const ShardRoute& route) const;

  const ResidentTasks& tasks_;
  const GpuBatch& batch_;
  const BoundBatch& bound_;
  cuda::Scratch& scratch_;

  std::vector<cuda::CountTask> checks_;
  cuda::TaskList<cuda::MapIdsTask> mappings_;
  // Beside the batch's ids. Array n has the rows from each feature's nth table with an id map.
  std::vector<int64_t*> mapped_;
  std::vector<size_t> maps_of_feature_;  // So far.
  cuda::Lookups lookups_;
  cuda::TaskList<cuda::ExpandTask> expansions_;
  std::vector<Part> parts_;
  std::vector<Assembly> assemblies_;
};

}  // namespace shardwright
