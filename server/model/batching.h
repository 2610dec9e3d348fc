// Joins the inputs of several requests along their first dimension, and cuts the outputs apart.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/formats/dense_tensor.h"

namespace shardwright::server {

// The size that every input has in its first dimension, or 0 if they differ or bags are shared.
// Throws for an unsound batch.
int64_t count_samples(const ModelInputs& inputs);

// Each has samples. Throws if they differ in anything else than their numbers of samples.
ModelInputs concat_inputs(std::span<const ModelInputs> parts);

// The outputs for each part. They share the memory. Throws unless each output has a row for each
// sample or, if `has_sequences`, is followed by its "<name>.lengths".
std::vector<std::vector<DenseTensor>> split_outputs(std::span<const DenseTensor> outputs,
                                                    std::span<const int64_t> samples,
                                                    bool has_sequences);

// One sample in the form of `like`, with empty bags and zeros.
ModelInputs blank_sample(const ModelInputs& like);

// With the fp32 tensors multiplied by `factor`.
ModelInputs scale_floats(ModelInputs inputs, float factor);

}  // namespace shardwright::server
