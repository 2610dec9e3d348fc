// The ranks that a model is spread over, and how they serve.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "shardwright/core/cost_constants.h"
#include "shardwright/core/device.h"
#include "shardwright/core/enum_names.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright {

// Who holds a batch.
enum class Serving {
  kLocal,      // One process drives all ranks. Replicas split the batch.
  kPerRank,    // One process per rank; each passes its own batch and gets its own outputs.
  kFrontEnd,   // As kPerRank, but only rank 0 has batches.
  kSameBatch,  // Every process holds the same batch and gets the whole output.
};
constexpr auto enum_names(Serving) {
  return std::array{"local", "per_rank", "front_end", "same_batch"};
}

// Where rows are kept that do not fit a rank's memory.
enum class Spill {
  kNone,
  kHost,  // For GPUs: in pinned host memory.
  kDisk,  // For CPUs: in the checkpoint.
};
constexpr auto enum_names(Spill) { return std::array{"none", "host", "disk"}; }

// The one that suits a device.
constexpr Spill spill_of(DeviceType device) {
  return device == DeviceType::kCpu ? Spill::kDisk : Spill::kHost;
}

struct Topology {
  int world_size = 0;        // 0: as many as `memory` lists, else the plan's, else 1.
  int local_world_size = 0;  // Ranks per host. 0: all on one host.
  DeviceType compute_device = DeviceType::kCpu;
  Serving serving = Serving::kLocal;

  std::vector<int64_t> memory_bytes;  // One size for all ranks, or one each. Empty: unlimited.
  double reserve_fraction = 0;        // Of memory_bytes.
  int64_t reserve_bytes = 0;

  int64_t row_alignment = 0;  // Bytes, a power of two. It can only widen the device's own.
  int max_in_flight = 2;      // Calls that may hold buffers at once.
  ScalarType output_dtype = ScalarType::kFloat32;
  CostConstants costs;

  Spill spill = Spill::kNone;                // What the planner may use. A plan states its own.
  std::optional<int64_t> host_memory_bytes;  // Of each host, for Spill::kHost. Unset: unlimited.

  // What tables and buffers may take on a rank once reserves are set aside, or kUnlimited.
  int64_t capacity_bytes(int rank) const;
  // Resident rows start at multiples of this: 4 on CPU and 16 on CUDA, unless widened.
  int64_t resident_row_alignment() const;
  int host_of(int rank) const { return rank / local_world_size; }
  int host_count() const { return host_of(world_size - 1) + 1; }

  bool operator==(const Topology&) const = default;
};

// Fills in the world sizes, and throws if the topology is invalid. Every other function that takes
// a Topology expects a completed one. Completing twice changes nothing.
Topology complete_topology(Topology topology, int default_world_size = 1);

}  // namespace shardwright
