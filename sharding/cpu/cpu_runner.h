// ShardedModel's calls, for weights that lie in host memory.

#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "shardwright/sharding/cpu/in_place_lookups.h"
#include "shardwright/sharding/cpu/input_dist.h"
#include "shardwright/sharding/cpu/output_pool.h"
#include "shardwright/sharding/lookup/runner.h"
#include "shardwright/sharding/types/runtime_options.h"

namespace shardwright {

class CpuRunner final : public Runner {
 public:
  struct Context {
    const ResidentWeights* weights;  // Null for a remote caller.
    const RuntimeOptions& options;
    ShardClient* client = nullptr;  // Null if this process holds every rank.
    OutputPool& output_pool;
  };

  CpuRunner(const LookupPlan& plan, const Context& context, StatsRegistry& registry);

  Outputs forward(const Batch& batch, const GpuCall& call) override;
  int64_t forward_into(const Batch& batch, std::span<const MutableTensorView> matrices,
                       const GpuCall& call) override;
  std::vector<int64_t> output_rows(const Batch& batch, const GpuCall& call) override;

  // For a caller whose client changes from call to call.
  void send_through(ShardClient& client) { context_.client = &client; }
  int64_t buffer_bytes() const { return input_dist_.buffer_bytes(); }

 private:
  // Fills matrices_ for the batch that is bound. Returns the number of skipped ids.
  int64_t look_up();

  const LookupPlan& plan_;
  Context context_;
  std::optional<InPlaceLookups> in_place_;
  InputDist input_dist_;
  std::vector<MutableTensorView> matrices_;
};

}  // namespace shardwright
