#include "shardwright/inference/module_outputs.h"

#include "shardwright/core/error.h"

namespace shardwright {

OutputSpec module_outputs(const Model& model, const std::string& path, ScalarType dtype) {
  OutputSpec spec{.dtype = dtype};
  for (const ModelOutput& output : list_outputs(model)) {
    if (model.modules[output.module].path != path) continue;
    if (spec.groups.empty() || output.is_sequence) spec.groups.emplace_back();
    spec.groups.back().outputs.push_back(output.full_name);
    // As in TorchRec, a sequence has a row for each id that was given, in a variable batch too.
    spec.expand = !output.is_sequence;
  }
  if (spec.groups.empty()) refuse("the model has no module {}", in_quotes(path));
  return spec;
}

}  // namespace shardwright
