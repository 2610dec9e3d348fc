// A LibTorch model over a c10d process group that the caller made.

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "shardwright/comm/c10d/adapter.h"
#include "shardwright/core/batch_ops.h"
#include "shardwright/inference/torch/collections.h"
#include "shardwright/inference/torch/module_tree.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/scratch_folder.h"
#include "shardwright/tests/support/test_group.h"

namespace shardwright {
namespace {

// As PyTorch makes one, with Gloo listed for both kinds of device.
c10::intrusive_ptr<c10d::ProcessGroup> gloo_group(const std::string& store_path, int rank) {
  const auto store = c10::make_intrusive<c10d::FileStore>(store_path, 2);
  const auto options = c10d::ProcessGroupGloo::Options::create();
  options->devices = {c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1")};
  const c10::intrusive_ptr<c10d::Backend> gloo =
      c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, 2, options);
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, rank, 2);
  for (const c10::DeviceType device : {c10::kCPU, c10::kCUDA}) {
    group->setBackend(device, c10d::ProcessGroup::GLOO, gloo);
  }
  return group;
}

TEST(ProcessGroup, CarriesAModuleTreeAndTheCallersOwnCollectives) {
  const ScratchFolder folder;
  fork_ranks(2, [&](const Rendezvous& at) {
    const auto group = gloo_group(folder / "store", at.rank);
    const std::shared_ptr<Communicator> communicator = make_communicator(group);
    EXPECT_MENTIONS(refusal([&] { communicator->backend_for({DeviceType::kCuda}); }),
                    "only for cpu");

    // Only rank 0 has weights. FP16 holds them exactly.
    EmbeddingBagCollection ebc(
        std::vector<TableConfig>{
            {.name = "t", .num_embeddings = 6, .embedding_dim = 2, .data_type = DataType::kFp16}},
        at.rank == 0 ? at::kCPU : at::kMeta);
    const at::Tensor weight = at::arange(12.0).view({6, 2});
    if (at.rank == 0) ebc->parameters()[0].detach().copy_(weight);
    {
      const c10::InferenceMode sharding;
      shard_quant_model(*ebc,
                        {.sharding_plan = ShardingPlan{{{"", "t", ShardingType::kRowWise, {0, 1}}}},
                         .runtime = {.group = {communicator, 0}}});
    }

    const KeyedJaggedTensor features(make_batch({{"t", {{at.rank, 5}}}}));
    {
      const c10::InferenceMode serving;
      if (at.rank == 0) {
        EXPECT_MENTIONS(refusal([&] { ebc->forward_into(features, at::Tensor()); }), "buffer");
      } else {
        engine_of(*ebc).sit_out();
      }
      EXPECT_TRUE(ebc->forward(features).values()[0].equal(weight[at.rank] + weight[5]));
    }
    std::vector<at::Tensor> ones = {at::ones({1})};
    group->getBackend(c10::kCPU)->allreduce(ones)->wait();
    EXPECT_EQ(ones[0].item<float>(), 2);
  });
}

}  // namespace
}  // namespace shardwright
