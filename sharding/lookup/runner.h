// Executes a LookupPlan on one kind of device. The methods are ShardedModel's.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/sharding/lookup/bound_batch.h"
#include "shardwright/sharding/lookup/request_counters.h"
#include "shardwright/sharding/types/gpu_call.h"

namespace shardwright {

// Serves one call at a time and is then reused. Its arguments must outlive it.
class Runner {
 public:
  virtual ~Runner() = default;

  virtual Outputs forward(const Batch& batch, const GpuCall& call) = 0;
  virtual int64_t forward_into(const Batch& batch, std::span<const MutableTensorView> matrices,
                               const GpuCall& call) = 0;
  virtual std::vector<int64_t> output_rows(const Batch& batch, const GpuCall& call) = 0;
  virtual DeviceId output_device(const Batch& /*batch*/) const { return {}; }
  virtual int64_t check_deferred() { return 0; }

  RequestCounters& counters() { return counters_; }

 protected:
  Runner(const LookupPlan& plan, StatsRegistry& registry)
      : bound_(plan), counters_(registry, plan) {}

  BoundBatch& bound() { return bound_; }

 private:
  BoundBatch bound_;
  RequestCounters counters_;
};

}  // namespace shardwright
