// One call for several collections, with the outputs written straight into named matrices.
//
//   GroupedLookup towers(*model, {.groups = {{"user", {"age", "history"}}, {"item", {"movie"}}}});
//   GroupedOutputs outputs = towers.forward(features);
//   at::Tensor scores = (user_tower(outputs["user"]) * item_tower(outputs["item"])).sum(1);

#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwright/inference/torch/jagged_tensor.h"
#include "shardwright/sharding/types/outputs.h"

namespace torch::nn {
class Module;
}

namespace shardwright {

struct FoundCollection;

// Owns its memory, and may outlive the model.
struct GroupedOutputs {
  // These two are beside layout->matrices.
  std::vector<at::Tensor> matrices;  // [samples, columns]; for a sequence, [ids, columns].
  std::vector<at::Tensor> lengths;   // int64 [samples] for a sequence, else undefined.
  int64_t skipped_ids = 0;           // In this call, under BadIds::kSkip.
  std::shared_ptr<const OutputLayout> layout;

  // By the name of a group. Without groups: by a pooled collection's path, or "<path>/<output>".
  const at::Tensor& operator[](std::string_view name) const;
  JaggedTensor sequence(std::string_view name) const;
};

// A handle, meant to be made once and kept, as a member of a module for instance. It follows its
// collections from float to quantized to sharded, and never keeps their old weights alive. Every
// method may be called from many threads at once.
class GroupedLookup {
 public:
  // Over the collections that `root` holds now, or over `root` if it is one. Paths in `spec` start
  // at `root`. The collections that have outputs in `spec` must all be float, or have been
  // quantized or sharded by one call. If `spec` has no dtype, outputs have that of the first.
  explicit GroupedLookup(const torch::nn::Module& root, const OutputSpec& spec = {});
  GroupedLookup(std::vector<FoundCollection> collections, const OutputSpec& spec);

  GroupedOutputs forward(const KeyedJaggedTensor& features) const;

  // Writes to one tensor for each of matrices(), such as a column slice of a larger one. They must
  // have the outputs' dtype and not overlap. Returns the number of skipped ids.
  int64_t forward_into(const KeyedJaggedTensor& features, at::TensorList buffers) const;

  // Which output lies in which columns. A slot's `output` is an index in outputs().
  const std::vector<OutputMatrix>& matrices() const;
  const std::vector<ModelOutput>& outputs() const;

  // In all calls so far.
  int64_t skipped_ids() const;

 private:
  class State;

  std::shared_ptr<State> state_;
};

}  // namespace shardwright
