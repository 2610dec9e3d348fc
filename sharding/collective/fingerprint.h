// Digests by which ranks learn, before data moves, that they were given different things.

#pragma once

#include <cstdint>
#include <span>

#include "shardwright/core/plan.h"
#include "shardwright/quant/table_reader.h"

namespace shardwright {

// Of what decides the outputs, and not of hints to the planner.
uint64_t digest_model(const Model& model);

uint64_t digest_plan(const Placement& placement, const Topology& topology);

// The source's own digest, if it has one, and the types, shapes and a fixed sample of rows of the
// tables' tensors. Without the first, a change to other rows goes unnoticed.
uint64_t digest_weights(const WeightSource& source, std::span<const TableReader> readers);

}  // namespace shardwright
