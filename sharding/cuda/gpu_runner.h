// ShardedModel's calls, for weights that lie on GPUs.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "shardwright/sharding/cuda/gpu_schedule.h"
#include "shardwright/sharding/cuda/small_call.h"
#include "shardwright/sharding/sharded_model.h"
#include "shardwright/sharding/store/gpu_ranks.h"

namespace shardwright {

class Group;
class RequestCounters;

// What a call borrows from its workspace.
struct CallState {
  BoundBatch& bound;
  RequestCounters& counters;
};

// Any number of threads may call. Its arguments must outlive it.
class GpuRunner {
 public:
  // `group` is null if this process holds every rank.
  GpuRunner(const Schedule& schedule, const Topology& topology, const RuntimeOptions& options,
            Group* group);

  // In a group, these two are for Group::run().
  Outputs forward(const Batch& batch, const GpuCall& call, CallState state) const;
  int64_t forward_into(const Batch& batch, std::span<const MutableTensorView> matrices,
                       const GpuCall& call, CallState state) const;
  std::vector<int64_t> output_rows(const Batch& batch, const GpuCall& call) const;
  DeviceId output_device(const Batch& batch) const;
  int64_t check_deferred() const;

 private:
  class Call;
  // Lists the matrices to write.
  using Provide = std::function<std::vector<MutableTensorView>(const BoundBatch&, cuda::Stream&)>;

  int64_t run(const Batch& batch, const GpuCall& given, CallState state,
              const Provide& provide) const;
  void look_up(Call& call, std::span<const MutableTensorView> matrices) const;
  bool is_error(const cuda::Faults& faults) const;
  [[noreturn]] void refuse_deferred(const cuda::Faults& faults) const;

  const GpuSchedule schedule_;
  const RuntimeOptions& options_;
  GpuRanks& ranks_;
  Group* const group_;
  std::vector<SmallCalls> small_calls_;  // By home. Empty in a group, where a call is also a turn.
};

}  // namespace shardwright
