// A small DLRM in LibTorch. Its tables are quantized and sharded in place, and the same forward()
// serves before and after.
//
//   tools/bazel run //examples:dlrm

#include <cstdlib>
#include <exception>
#include <iostream>
#include <vector>

#include <torch/nn/modules/linear.h>

#include "shardwright/inference/torch/collections.h"
#include "shardwright/inference/torch/module_tree.h"

namespace sw = shardwright;

namespace {

constexpr int64_t kDenseFeatures = 13;
constexpr int64_t kDim = 64;
constexpr int64_t kVectors = 4;  // The dense features' and three sparse ones.

std::vector<sw::TableConfig> tables() {
  return {{.name = "user", .num_embeddings = 1000, .embedding_dim = kDim},
          {.name = "movie",
           .num_embeddings = 500,
           .embedding_dim = kDim,
           .feature_names = {"movie", "history"},
           .pooling = sw::Pooling::kMean,
           .pooling_factors = {1, 30}}};
}

struct DlrmImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& dense, const sw::KeyedJaggedTensor& features) {
    const at::Tensor vectors = at::cat({bottom(dense).relu(), ebc(features).values()}, 1)
                                   .view({dense.size(0), kVectors, kDim});
    return top(vectors.bmm(vectors.transpose(1, 2)).flatten(1)).sigmoid().squeeze(1);
  }

  sw::EmbeddingBagCollection ebc = register_module("ebc", sw::EmbeddingBagCollection(tables()));
  torch::nn::Linear bottom = register_module("bottom", torch::nn::Linear(kDenseFeatures, kDim));
  torch::nn::Linear top = register_module("top", torch::nn::Linear(kVectors* kVectors, 1));
};
TORCH_MODULE(Dlrm);

bool run() {
  at::manual_seed(1);
  Dlrm dlrm;  // A trained one would now be filled by sw::load_checkpoint(*dlrm, path).

  const c10::InferenceMode inference;
  const at::Tensor dense = at::rand({2, kDenseFeatures});
  const auto features = sw::KeyedJaggedTensor::from_lengths_sync(
      {"user", "movie", "history"}, /*values=*/at::tensor({7, 912, 3, 499, 1, 5, 44}),
      /*lengths=*/at::tensor({1, 1, 1, 1, 3, 0}));
  const at::Tensor in_float = dlrm(dense, features);

  sw::quantize_inference_model(dlrm, {.per_table_weight_dtype = {{"user", sw::DataType::kFp16}}});
  const at::Tensor quantized = dlrm(dense, features);

  auto [model, plan] = sw::shard_quant_model(dlrm, {.topology = {.world_size = 2}});
  const at::Tensor sharded = model(dense, features);

  for (const sw::TableSharding& table : plan.tables) {
    std::cout << table.table << ": " << sw::name_of(table.sharding_type) << " on ranks "
              << table.ranks << '\n';
  }
  std::cout << *model << "\nScores in float, quantized and sharded:\n"
            << at::stack({in_float, quantized, sharded}) << '\n';
  // Quantizing costs a little precision. Sharding at most reorders the additions.
  return quantized.allclose(in_float, 0, 1e-3) && sharded.allclose(quantized, 0, 1e-6);
}

}  // namespace

int main() {
  try {
    return run() ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
