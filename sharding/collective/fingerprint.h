// Digests by which ranks learn, before data moves, that they were given different things.

#pragma once

#include <cstdint>
#include <span>

#include "shardwright/core/plan.h"
#include "shardwright/quant/table_reader.h"
#include "shardwright/sharding/collective/routes.h"
#include "shardwright/sharding/lookup/bound_batch.h"

namespace shardwright {

// Of what decides the outputs, and not of hints to the planner.
uint64_t digest_model(const Model& model);

uint64_t digest_plan(const Placement& placement, const Topology& topology);

// The source's own digest, if it has one, and the types, shapes and a fixed sample of rows of the
// tables' tensors. Without the first, a change to other rows goes unnoticed.
uint64_t digest_weights(const WeightSource& source, std::span<const TableReader> readers);

// Of what a same_batch round computes: the asks, and the bags that they read. The order of keys and
// the width of integers do not matter.
uint64_t digest_request(const Routes& routes, const BoundBatch& bound);

}  // namespace shardwright
