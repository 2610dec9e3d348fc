#include "shardwright/sharding/types/outputs.h"

#include <unordered_map>
#include <unordered_set>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// Finds outputs by their full or short names.
class OutputNames {
 public:
  explicit OutputNames(const std::vector<ModelOutput>& outputs) : outputs_(outputs) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      full_.emplace(outputs[i].full_name, i);
      short_.emplace(outputs[i].name, i);
    }
  }

  size_t find(std::string_view name) const {
    if (const auto found = full_.find(name); found != full_.end()) return found->second;
    const auto [first, last] = short_.equal_range(name);
    if (first == last) {
      std::vector<std::string_view> known;
      for (const ModelOutput& output : outputs_) {
        known.insert(known.end(), {output.name, output.full_name});
      }
      refuse("the model has no output {}; the nearest is {}", in_quotes(name),
             in_quotes(nearest_word(name, known)));
    }
    if (std::next(first) != last) {
      refuse("several modules have an output {}; use a full name, such as {}", in_quotes(name),
             in_quotes(outputs_[first->second].full_name));
    }
    return first->second;
  }

 private:
  const std::vector<ModelOutput>& outputs_;
  std::unordered_map<std::string_view, size_t> full_;
  std::unordered_multimap<std::string_view, size_t> short_;
};

void append(OutputLayout& layout, size_t output) {
  OutputMatrix& matrix = layout.matrices.back();
  matrix.slots.push_back({output, matrix.columns});
  matrix.columns += layout.outputs[output].dim;
  matrix.is_sequence = layout.outputs[output].is_sequence;
}

void group_by_module(const Model& model, OutputLayout& layout) {
  for (size_t i = 0; i < layout.outputs.size(); ++i) {
    const ModelOutput& output = layout.outputs[i];
    if (output.is_sequence || !layout.expand) {
      layout.matrices.push_back({output.full_name});
    } else if (i == 0 || layout.outputs[i - 1].module != output.module) {
      layout.matrices.push_back({model.modules[output.module].path});
    }
    append(layout, i);
  }
}

void group_as_asked(const std::vector<OutputGroup>& groups, OutputLayout& layout) {
  const OutputNames names(layout.outputs);
  std::unordered_set<std::string_view> group_names;
  for (const OutputGroup& group : groups) {
    if (group.outputs.empty()) refuse("output group {} is empty", in_quotes(group.name));
    if (!group.name.empty() && !group_names.insert(group.name).second) {
      refuse("two output groups are named {}", in_quotes(group.name));
    }
    layout.matrices.push_back({group.name});
    for (const std::string& name : group.outputs) {
      append(layout, names.find(name));
      if (layout.matrices.back().is_sequence && group.outputs.size() > 1) {
        refuse("output group {}: {} is a sequence, with a row for each id, so it must be alone",
               in_quotes(group.name), in_quotes(name));
      }
    }
  }
}

NamedOutput view_slot(const OutputLayout& layout, const OutputTensor& matrix,
                      const OutputSlot& slot) {
  const ModelOutput& output = layout.outputs[slot.output];
  NamedOutput named{output.full_name, matrix.values.view.slice_columns(slot.column, output.dim)};
  if (matrix.lengths) named.lengths = matrix.lengths->view;
  return named;
}

}  // namespace

OutputLayout lay_out_outputs(const Model& model, const OutputSpec& spec, ScalarType default_dtype) {
  OutputLayout layout{.outputs = list_outputs(model),
                      .dtype = spec.dtype.value_or(default_dtype),
                      .expand = spec.expand};
  if (!is_output_type(layout.dtype)) {
    refuse("the output type is {}, but must be fp32, fp16 or bf16", layout.dtype);
  }
  if (spec.groups.empty()) {
    group_by_module(model, layout);
  } else {
    group_as_asked(spec.groups, layout);
  }
  return layout;
}

std::vector<NamedOutput> Outputs::named() const {
  std::vector<NamedOutput> result;
  for (size_t m = 0; m < matrices.size(); ++m) {
    for (const OutputSlot& slot : layout->matrices[m].slots) {
      result.push_back(view_slot(*layout, matrices[m], slot));
    }
  }
  return result;
}

NamedOutput Outputs::at(std::string_view name) const {
  const size_t output = OutputNames(layout->outputs).find(name);
  for (size_t m = 0; m < matrices.size(); ++m) {
    for (const OutputSlot& slot : layout->matrices[m].slots) {
      if (slot.output == output) return view_slot(*layout, matrices[m], slot);
    }
  }
  refuse("output {} is in none of the groups that were asked for", in_quotes(name));
}

}  // namespace shardwright
