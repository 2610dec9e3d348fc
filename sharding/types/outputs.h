// Which outputs a call computes, how they are arranged in matrices, and the result.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardwright/core/model.h"
#include "shardwright/core/model_outputs.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright {

// Outputs to be written side by side in one matrix. A sequence output must be alone in its group.
struct OutputGroup {
  std::string name;
  std::vector<std::string> outputs;  // Full names ("ebc/movie"), or short ones that are unique.
};

struct OutputSpec {
  // One matrix each. An output may be in several groups; one that is in none is not looked up, and
  // its key is not needed. Empty: a matrix for each pooled module, named by its path, and one for
  // each sequence output (for every output, if `expand` is false), in the model's order.
  std::vector<OutputGroup> groups;
  // False: outputs have a row for each of their key's bags, and inverse indices are not applied.
  // The keys of one group must then have the same number of bags.
  bool expand = true;
  std::optional<ScalarType> dtype;  // Unset: the topology's output_dtype.
};

struct OutputSlot {
  size_t output = 0;  // In OutputLayout::outputs.
  int64_t column = 0;
};

struct OutputMatrix {
  std::string name;
  bool is_sequence = false;
  int64_t columns = 0;
  std::vector<OutputSlot> slots;
};

// An OutputSpec, resolved.
struct OutputLayout {
  std::vector<ModelOutput> outputs;  // All of the model's.
  std::vector<OutputMatrix> matrices;
  ScalarType dtype = ScalarType::kFloat32;
  bool expand = true;
};

OutputLayout lay_out_outputs(const Model& model, const OutputSpec& spec, ScalarType default_dtype);

struct OutputTensor {
  Tensor values;                  // [samples, columns]; for a sequence, [ids, columns].
  std::optional<Tensor> lengths;  // int64 [samples], for a sequence.
};

// Owns its memory, and may outlive the model.
struct Outputs {
  std::shared_ptr<const OutputLayout> layout;
  std::vector<OutputTensor> matrices;  // Beside layout->matrices.
  int64_t skipped_ids = 0;             // Under BadIds::kSkip; once for each table that read the id.

  // These view `matrices`.
  std::vector<NamedOutput> named() const;       // In the layout's order.
  NamedOutput at(std::string_view name) const;  // A full name, or a short one that is unique.
};

// Copies outputs that lie on a GPU, once `stream` has written them. Others are left as they are.
Outputs to_host(Outputs outputs, void* stream = nullptr);

}  // namespace shardwright
