// How a model takes part in a group with one process per rank.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "shardwright/core/topology.h"
#include "shardwright/core/weight_source.h"

namespace shardwright {

class Communicator;

// All ranks must give the same values.
struct GroupOptions {
  std::shared_ptr<Communicator> communicator;  // Null: this process holds every rank.
  // If set, only this rank reads weights, and it sends the others their shards.
  std::optional<int> source_rank;
  // fp16 or bf16. Outputs that would travel as fp32 travel as this, which waives bit-identity.
  std::optional<ScalarType> wire_dtype;
  // A rank may use this much for others' requests even if the plan counts less, so that a plan for
  // small batches does not cut a large one into crumbs.
  int64_t least_buffer_bytes = int64_t{4} << 20;

  bool reads_weights() const;
};

// For options that have a communicator.
void check_group_options(const GroupOptions& group);

// Gives a topology the group's world size, and "per_rank" serving in place of "local". Refuses one
// that states another world size.
Topology topology_for_group(Topology topology, const GroupOptions& group);

// What a rank that is not the source passes for its weights.
const WeightSource& no_weights();

}  // namespace shardwright
