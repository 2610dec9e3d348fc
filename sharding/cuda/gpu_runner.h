// ShardedModel's calls, for weights that lie on GPUs.

#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "shardwright/sharding/cuda/small_call.h"
#include "shardwright/sharding/lookup/runner.h"
#include "shardwright/sharding/lookup/shard_client.h"
#include "shardwright/sharding/store/version.h"

namespace shardwright {

class GpuRunner final : public Runner {
 public:
  // There is a plan for each of this process's ranks. `group` is null if those are all the ranks.
  GpuRunner(const std::deque<LookupPlan>& plans, const Version& version,
            const RuntimeOptions& options, ShardClient* group, StatsRegistry& registry);

  Outputs forward(const Batch& batch, const GpuCall& call) override;
  int64_t forward_into(const Batch& batch, std::span<const MutableTensorView> matrices,
                       const GpuCall& call) override;
  std::vector<int64_t> output_rows(const Batch& batch, const GpuCall& call) override;
  DeviceId output_device(const Batch& batch) const override;
  int64_t check_deferred() override;

 private:
  class Call;
  // Lists the matrices to write.
  using Provide = std::function<std::vector<MutableTensorView>(const BoundBatch&, cuda::Stream&)>;

  int64_t run(const Batch& batch, const GpuCall& given, const Provide& provide);
  void look_up(Call& call, std::span<const MutableTensorView> matrices) const;
  bool is_error(const cuda::Faults& faults) const;
  [[noreturn]] void refuse_deferred(const cuda::Faults& faults) const;

  const std::deque<LookupPlan>& plans_;
  const Version& version_;
  const RuntimeOptions& options_;
  GpuRanks& ranks_;
  ShardClient* const group_;
  std::vector<SmallCalls> small_calls_;  // Beside plans_. Empty in a group, where calls take turns.
};

}  // namespace shardwright
