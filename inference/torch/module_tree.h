// Quantizes, shards, loads and saves the collections in a tree of LibTorch modules.
//
//   Dlrm dlrm;
//   quantize_inference_model(dlrm, {.quantization_dtype = DataType::kInt4});
//   auto [sharded, plan] = shard_quant_model(dlrm, {.topology = {.world_size = 4}});
//
// Plans and checkpoints know a collection by its dotted path from `root`, which is empty if `root`
// is the collection. One that is registered twice has its first path. No other thread may use the
// tree during a call that changes it.

#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "shardwright/inference/quantize.h"
#include "shardwright/inference/shard.h"

namespace at {
class Tensor;
}

namespace torch::nn {
class Module;
}

namespace shardwright {

// A module's holder, or a pointer to one.
template <typename Pointer>
concept ModulePointer = requires(Pointer module) {
  { *module } -> std::convertible_to<torch::nn::Module&>;
};

struct QuantizeModelOptions {
  // For all tables. Unset: each has the data_type of its config, by default INT8.
  std::optional<DataType> quantization_dtype;
  // Overrides that. A key is "<path>/<table>", or a name, for every table that has it.
  std::map<std::string, DataType> per_table_weight_dtype;
  ScalarType output_dtype = ScalarType::kFloat32;
  RuntimeOptions runtime;
};

// Replaces the tables of every collection by quantized, unsharded ones, and frees the old weights.
// They lie on the device of the first. Tables that are quantized already cannot change type. If it
// throws, nothing has changed.
void quantize_inference_model(torch::nn::Module& root, const QuantizeModelOptions& options = {});

// Plans all collections as one model, for batches of `batch_size`, unless a plan is supplied.
// Replaces their tables, be they float, quantized or sharded, by shards of the same weights, and
// frees the old ones. An output_dtype other than fp32 in the topology replaces the collections'
// own. Returns the plan, with every shard stated. If it throws, nothing has changed.
ShardingPlan shard_quant_model(torch::nn::Module& root, const ShardOptions& options = {},
                               int64_t batch_size = Model().batch_size);

// The same, but the tables' weights come from a float or quantized safetensors checkpoint, a few
// rows at a time. With collections on the meta device, no float table is ever allocated.
ShardingPlan shard_quant_model(torch::nn::Module& root, const std::filesystem::path& checkpoint,
                               const ShardOptions& options = {},
                               int64_t batch_size = Model().batch_size);

// Given a holder or a pointer, these three hand it back, as TorchRec's do.

template <ModulePointer Pointer>
Pointer quantize_inference_model(Pointer root, const QuantizeModelOptions& options = {}) {
  quantize_inference_model(*root, options);
  return root;
}

template <ModulePointer Pointer>
struct ShardedModule {
  Pointer model;
  ShardingPlan plan;
};

template <ModulePointer Pointer>
ShardedModule<Pointer> shard_quant_model(Pointer root, const ShardOptions& options = {},
                                         int64_t batch_size = Model().batch_size) {
  ShardingPlan plan = shard_quant_model(*root, options, batch_size);
  return {std::move(root), std::move(plan)};
}

template <ModulePointer Pointer>
ShardedModule<Pointer> shard_quant_model(Pointer root, const std::filesystem::path& checkpoint,
                                         const ShardOptions& options = {},
                                         int64_t batch_size = Model().batch_size) {
  ShardingPlan plan = shard_quant_model(*root, checkpoint, options, batch_size);
  return {std::move(root), std::move(plan)};
}

// The engine behind a quantized or sharded tree, for its reload(), stats(), serve(), stop(),
// sit_out() and check_deferred(). Refused unless one call made all the collections.
ShardedModel engine_of(const torch::nn::Module& root);

// ShardedModel::update_rows() of that engine, for tensors. Like its reload(), it may overlap
// lookups.
ChangeReport update_rows(const torch::nn::Module& root, std::string_view table,
                         const at::Tensor& ids, const at::Tensor& rows);

// The tree's tables as plain values, to plan ahead or to write as a config.
Model model_of(const torch::nn::Module& root);

// Fills every parameter and buffer of the tree from the tensor of its name in a safetensors file,
// converting dtypes. Collections that are quantized or on the meta device are left alone, as are
// tensors that the tree has no use for. All names and shapes are checked before anything changes.
void load_checkpoint(torch::nn::Module& root, const std::filesystem::path& checkpoint);

// Writes the tree's tables, but not its dense layers, as quantize_checkpoint() does. Float tables
// are quantized on the way and stay float in the tree.
QuantizeReport save_quantized_checkpoint(const torch::nn::Module& root,
                                         const std::filesystem::path& output,
                                         const QuantizeOptions& options = {});

}  // namespace shardwright
