// A module with a collection of each kind, a batch for it, and ways to compare tensors.

#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/inference/torch/collections.h"
#include "shardwright/inference/torch/module_tree.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright {

using Ids = std::vector<int64_t>;
using Names = std::vector<std::string>;
using Tables = std::vector<TableConfig>;
using torch::nn::Module;

#define EXPECT_SAME(actual, expected) EXPECT_PRED2(same, actual, expected)
#define EXPECT_REFUSED(statement, fragment) EXPECT_MENTIONS(refusal([&] { statement; }), fragment)

inline bool same(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.equal(b);
}

inline at::Tensor longs(const Ids& values) { return at::tensor(at::IntArrayRef(values)); }

// The same values, at every other place of a larger tensor.
inline at::Tensor strided(const at::Tensor& tensor) {
  return at::stack({tensor, tensor.neg()}, -1).select(-1, 0);
}

inline at::Tensor parameter(const Module& module, const std::string& name) {
  return module.named_parameters()[name].detach();
}

inline std::filesystem::path scratch(const std::string& name) { return testing::TempDir() + name; }

inline ShardingPlan plan_all(const Module& root, ShardingType type, const std::vector<int>& ranks) {
  ShardingPlan plan;
  for (const ModuleConfig& module : model_of(root).modules) {
    for (const TableConfig& table : module.tables) {
      plan.tables.push_back({module.path, table.name, type, ranks});
    }
  }
  return plan;
}

// One collection of each kind. Weights are distinct multiples of 1/4 that fp16 holds and means
// are over powers of two, so float, FP16 and every plan must give exactly the same sums.
struct Net : Module {
  Net() {
    int64_t next = 1;
    for (const at::Tensor& tensor : parameters()) {
      tensor.detach().copy_(at::arange(next, next + tensor.numel()).div(4).view(tensor.sizes()));
      next += tensor.numel();
    }
    ebc->set_index_remapping("tag", at::tensor({2, -1, 0, 1, -1, 2}));
  }

  at::Tensor row(const std::string& table, int64_t index) const {
    return parameter(*this, table + ".weight")[index];
  }
  at::Tensor everything(const KeyedJaggedTensor& features) const {
    return at::cat({ebc->forward(features).values().flatten(),
                    sequence->forward(features)["history"].values().flatten(),
                    positions->forward(features).values().flatten()});
  }

  EmbeddingBagCollection ebc = register_module(
      "ebc", EmbeddingBagCollection(
                 Tables{{"movie.v2", 9, 4, {"movie", "history"}},
                        {"rated", 9, 3, {"history"}, Pooling::kMean, {}, /*is_weighted=*/true},
                        {.name = "tag",
                         .num_embeddings = 6,
                         .embedding_dim = 2,
                         .num_embeddings_post_pruning = 3}}));
  EmbeddingCollection sequence =
      register_module("sequence", EmbeddingCollection(Tables{{"recent", 9, 2, {"history"}}}));
  FeatureProcessedEmbeddingBagCollection positions = register_module(
      "positions", FeatureProcessedEmbeddingBagCollection(Tables{{.name = "query",
                                                                  .num_embeddings = 9,
                                                                  .embedding_dim = 2,
                                                                  .feature_names = {"history"},
                                                                  .max_feature_lengths = {4}}}));
};

inline KeyedJaggedTensor features() {
  return KeyedJaggedTensor(make_batch({
      {"tag", {{0, 1}, {-1}, {3, 5}}},
      {"unused", {{99}, {}, {}}},
      {"history", {{1, 5, -1, 8}, {}, {2, 0}}, {{0.5F, 2, 3, 1}, {}, {4, 0.25F}}},
      {"movie", {{3}, {4}, {8}}},
  }));
}

enum class Form { kFloat, kQuantized, kColumnWise, kRowWise, kPlanned };

inline void convert(Module& root, Form form, const RuntimeOptions& runtime = {}) {
  if (form == Form::kFloat) return;
  quantize_inference_model(root, {.quantization_dtype = DataType::kFp16, .runtime = runtime});
  if (form == Form::kQuantized) return;
  ShardOptions options{.topology = {.world_size = 2}, .runtime = runtime};
  if (form != Form::kPlanned) {
    options.sharding_plan = plan_all(
        root, form == Form::kRowWise ? ShardingType::kRowWise : ShardingType::kColumnWise, {1, 0});
  }
  shard_quant_model(root, options);
}

}  // namespace shardwright
