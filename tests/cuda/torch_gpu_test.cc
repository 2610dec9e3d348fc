// The LibTorch API with CUDA tensors.

#include <ATen/ops/empty_like.h>
#include <c10/cuda/CUDAGuard.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/inference/torch/collections.h"
#include "shardwright/inference/torch/module_tree.h"
#include "shardwright/tests/cuda/gpu_test.h"
#include "shardwright/tests/cuda/graph_capture.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright {
namespace {

const at::Device kGpu(at::kCUDA, 0);

// Two collections with the same weights, quantized where they lie.
template <typename Collection>
std::pair<Collection, Collection> on_cpu_and_gpu(const std::vector<TableConfig>& tables) {
  const Collection on_cpu(tables);
  const Collection on_gpu(tables, kGpu);
  for (size_t t = 0; t < tables.size(); ++t) {
    on_gpu->parameters()[t].detach().copy_(on_cpu->parameters()[t].detach());
  }
  return {quantize_inference_model(on_cpu), quantize_inference_model(on_gpu)};
}

class TorchOnGpu : public GpuTest {
 protected:
  const Model model = three_tables();
  const std::vector<TableConfig> tables = model.modules[0].tables;
  const KeyedJaggedTensor features{make_random_batch(model, {1, true})};
};

TEST_F(TorchOnGpu, QuantizedAndShardedCollectionsGiveTheCpusValuesOnAnyStream) {
  auto [on_cpu, on_gpu] = on_cpu_and_gpu<EmbeddingBagCollection>(tables);
  const at::Tensor expected = on_cpu->forward(features).values();
  const c10::cuda::CUDAStreamGuard on_stream(c10::cuda::getStreamFromPool(false, 0));
  const at::Tensor values = on_gpu->forward(features.to(kGpu)).values();
  EXPECT_EQ(values.device(), kGpu);
  EXPECT_TRUE(values.cpu().equal(expected));

  ShardingPlan plan = plan_of_three(ShardingType::kColumnWise, {0, 1});
  for (TableSharding& table : plan.tables) table.module_path = "";
  shard_quant_model(*on_gpu, on_gpus(plan, {.runtime = {.gpu = {.defer_errors = true}}}));
  EXPECT_TRUE(on_gpu->forward(features).values().cpu().equal(expected));
  EXPECT_TRUE(on_gpu->forward(features.to(kGpu).permute({2, 0, 1})).values().cpu().equal(expected));
}

TEST_F(TorchOnGpu, SequencesHaveTheirLengthsOnTheGpu) {
  auto [on_cpu, on_gpu] = on_cpu_and_gpu<EmbeddingCollection>({tables[0]});
  const JaggedTensor expected = on_cpu->forward(features)["a"];
  const JaggedTensor actual = on_gpu->forward(features.to(kGpu))["a"];
  EXPECT_EQ(actual.lengths().device(), kGpu);
  EXPECT_TRUE(actual.lengths().cpu().equal(expected.lengths()));
  EXPECT_TRUE(actual.values().cpu().equal(expected.values()));
}

TEST_F(TorchOnGpu, AGraphOnLibTorchsStreamReplays) {
  auto [on_cpu, on_gpu] = on_cpu_and_gpu<EmbeddingBagCollection>(tables);
  const c10::cuda::CUDAStreamGuard on_stream(c10::cuda::getStreamFromPool(false, 0));
  const KeyedJaggedTensor input = features.to(kGpu);
  const at::Tensor output = at::empty_like(on_gpu->forward(input).values());
  const auto stream = cuda::open_gpu(0).stream(on_stream.current_stream().stream());
  const auto replay =
      cuda::capture_graph(*stream, [&, ebc = on_gpu] { ebc->forward_into(input, output); });

  input.values().fill_(7);
  replay();
  EXPECT_TRUE(output.cpu().equal(on_cpu->forward(input.to(at::kCPU)).values()));
  input.values().fill_(100);
  replay();
  EXPECT_MENTIONS(refusal([ebc = on_gpu] { engine_of(*ebc).check_deferred(); }),
                  "id 100 is outside");
}

}  // namespace
}  // namespace shardwright
