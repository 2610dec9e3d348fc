#include "shardwright/inference/verify.h"

#include <algorithm>

namespace shardwright {

Comparison compare_with_reference(const Model& model, const WeightSource& weights,
                                  const Batch& batch, std::span<const NamedOutput> outputs,
                                  const ProgressCallback& progress) {
  const Reference reference(model, weights, batch);
  if (!std::ranges::equal(reference.outputs(), outputs, {}, &ModelOutput::full_name,
                          &NamedOutput::full_name)) {
    return {.not_identical = 1,
            .out_of_bound = 1,
            .first_fault = "the outputs' names or order are not the model's"};
  }
  Comparison total;
  for (size_t i = 0; i < outputs.size(); ++i) {
    total += compare_output(reference.compute(reference.outputs()[i]), outputs[i]);
    if (progress) progress(static_cast<int64_t>(i) + 1, std::ssize(outputs));
  }
  return total;
}

}  // namespace shardwright
