#include "shardwright/tests/cuda/gpu_test.h"

#include <algorithm>

#include "shardwright/core/batch_ops.h"
#include "shardwright/inference/verify.h"
#include "shardwright/tests/support/expect_unsharded.h"

namespace shardwright {

void GpuStreamTest::SetUp() {
  GpuTest::SetUp();
  if (IsSkipped()) return;
  stream = cuda::open_gpu(0).new_stream();
  call.stream = stream->handle();
}

ShardOptions on_gpus(ShardingPlan plan, ShardOptions options) {
  options.topology.compute_device = DeviceType::kCuda;
  for (int rank = 0; rank < plan.world_size; ++rank) {
    options.runtime.gpu.indices.push_back(rank % cuda::gpu_count());
  }
  options.sharding_plan = std::move(plan);
  return options;
}

TensorView to_gpu(const TensorView& view, Batch& owner, cuda::Stream& stream) {
  const int64_t bytes = view.size() == 0 ? 0
                                         : view.at(view.rows() - 1, view.columns() - 1) -
                                               view.data + element_bytes(view.type);
  const Memory memory = stream.allocate(bytes);
  stream.upload(memory.get(), view.data, bytes);
  owner.owners.push_back(memory);
  return {memory.get(), view.type, view.dims, view.sizes, view.strides, stream.gpu().id()};
}

Batch to_gpu(Batch batch, cuda::Stream& stream) {
  batch.values = to_gpu(batch.values, batch, stream);
  for (auto* view : {&batch.lengths, &batch.offsets, &batch.weights, &batch.inverse_indices}) {
    if (*view) *view = to_gpu(**view, batch, stream);
  }
  return batch;
}

void expect_unsharded_on_gpu(const Model& model, const WeightSource& weights, const Batch& batch,
                             const ShardingPlan& plan, const Outputs& outputs, void* stream) {
  ASSERT_EQ(outputs.matrices.front().values.view.device.type, DeviceType::kCuda);
  expect_unsharded(model, weights, batch, to_host(outputs, stream), reordered_tables(model, plan));
}

std::string contents(const TensorView& view) {
  const Tensor copy = contiguous_copy(view);
  return {copy.view.as<char>(), static_cast<size_t>(copy.view.size_bytes())};
}

Model three_tables() {
  return complete_model(
      {{{.tables =
             {{.name = "a", .num_embeddings = 100, .embedding_dim = 32, .pooling_factors = {4}},
              {.name = "b",
               .num_embeddings = 100,
               .embedding_dim = 8,
               .pooling = Pooling::kMean,
               .data_type = DataType::kInt4,
               .pooling_factors = {3}},
              {.name = "c",
               .num_embeddings = 100,
               .embedding_dim = 5,
               .data_type = DataType::kFp16}}}},
       64});
}

ShardingPlan plan_of_three(ShardingType type, const std::vector<int>& ranks) {
  ShardingPlan plan{.world_size = std::ranges::max(ranks) + 1};
  for (const char* name : {"a", "b", "c"}) {
    plan.tables.push_back(
        {"ebc", name, type, type == ShardingType::kTableWise ? std::vector{ranks.back()} : ranks});
  }
  return plan;
}

Batch with_id(int64_t id) {
  return make_batch({{"c", {{1}, {2}}}, {"b", {{}, {3, id}}}, {"a", {{4, 5}, {99}}}});
}

}  // namespace shardwright
