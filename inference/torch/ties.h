// Tables of a module tree that share a weight, as after `a.set_data(b)`.

#pragma once

#include <vector>

#include "shardwright/inference/torch/collection_tables.h"

namespace shardwright {

// Sets `tied_to` in a model that has a module for each collection.
void state_ties(const std::vector<FoundCollection>& collections, Model& model);

// Tables of two types cannot be one. It warns of each that it unties.
void untie_other_types(Model& model);

// A dense layer's tensor keeps its floats when the table that it is tied to changes.
void warn_of_dense_ties(const std::vector<FoundCollection>& collections, const NamedTensors& dense);

}  // namespace shardwright
