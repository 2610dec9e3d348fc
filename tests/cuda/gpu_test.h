// What the tests of the engine on GPUs share. They run on however many there are.

#pragma once

#include <memory>
#include <string>

#include <gtest/gtest.h>

#include "shardwright/inference/shard.h"
#include "shardwright/quant/cuda/gpu.h"

namespace shardwright {

// Skips its tests where there is no GPU.
class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    if (cuda::gpu_count() == 0) GTEST_SKIP() << "there is no GPU";
  }
};

// With a stream on the first GPU, and a call that uses it.
class GpuStreamTest : public GpuTest {
 protected:
  void SetUp() override;

  std::shared_ptr<cuda::Stream> stream;
  GpuCall call;
};

// Deals the plan's ranks out to the GPUs.
ShardOptions on_gpus(ShardingPlan plan, ShardOptions options = {});

// Copies that keep their strides. They are only queued, so a call on another stream would miss
// them.
TensorView to_gpu(const TensorView& view, Batch& owner, cuda::Stream& stream);
Batch to_gpu(Batch batch, cuda::Stream& stream);

// As expect_unsharded(), for outputs on a GPU. Row-wise sums need only be within the bound.
void expect_unsharded_on_gpu(const Model& model, const WeightSource& weights, const Batch& batch,
                             const ShardingPlan& plan, const Outputs& outputs,
                             void* stream = nullptr);

// Of a view on the host.
std::string contents(const TensorView& view);

// Tables "a" (INT8, dim 32), "b" (INT4, dim 8, MEAN) and "c" (FP16, dim 5), of 100 rows each.
Model three_tables();
// Each on `ranks`, if the type takes several, and otherwise on the last.
ShardingPlan plan_of_three(ShardingType type, const std::vector<int>& ranks);
// Two samples for them, in which `id` is the last of "b".
Batch with_id(int64_t id);

}  // namespace shardwright
