// The part of a call that runs on its home rank: the one with the batch and the outputs.
//
// The home's own shards read the batch in place and write straight to the output's columns.
// That is the whole call on one GPU, unless samples share bags. Every other shard gets
// a route, which the owner of this object carries to its rank and back:
//
//   GpuRequest request(...);      checks the batch's shape, and counts the routes' ids
//   ...                           sends request.routes() off, and sets where their replies will lie
//   request.look_up_at_home(...); while the other ranks work
//   ...                           makes the stream wait for the replies
//   request.finish();             assembles them, and expands shared bags

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/sharding/cuda/gpu_batch.h"
#include "shardwright/sharding/cuda/input_dist.h"

namespace shardwright {

// Its arguments must outlive it.
class GpuRequest {
 public:
  // `batch` has been scanned in `scratch`. `matrices` have the right sizes, and any strides.
  GpuRequest(const GpuSchedule& schedule, int home_rank, const GpuBatch& batch,
             std::span<const MutableTensorView> matrices, cuda::Scratch& scratch);

  // By rank, and within a rank in the schedule's order.
  std::span<GpuRoute> routes() { return routes_; }

  // If any output is gathered: the same on all ranks that were given the same batch and outputs.
  uint64_t digest() const { return digest_; }

  void look_up_at_home(cuda::ReloadGuard guard) {
    lookups_.launch(scratch_, batch_.faults(), guard);
  }
  void finish();

 private:
  // A term of a result: the reply to a route, or else a matrix that the home fills.
  struct Part {
    const ShardUse* routed = nullptr;
    cuda::Matrix at_home;
  };
  struct Assembly {
    cuda::AssembleTask task;
    size_t first_part = 0;
  };

  void add_output(const OutputUse& output, MutableTensorView out);
  MutableTensorView expand_into(const OutputUse& output, const MutableTensorView& out);
  cuda::LookupTask lookup_in_place(const OutputUse& output, const ShardUse& shard) const;
  void add_route(const OutputUse& output, const ShardUse& shard, int64_t first_bag, int64_t bags);
  void add_remote_share(const OutputUse& output, size_t shard, const MutableTensorView& out);
  void add_check(const OutputUse& output);

  const int home_rank_;
  const GpuBatch& batch_;
  const BoundBatch& bound_;
  cuda::Scratch& scratch_;

  std::vector<cuda::CountTask> checks_;
  cuda::Lookups lookups_;
  cuda::TaskList<cuda::ExpandTask> expansions_;
  std::vector<GpuRoute> routes_;
  std::vector<Part> parts_;
  std::vector<Assembly> assemblies_;
  uint64_t digest_ = 0;
};

}  // namespace shardwright
