#include "shardwright/core/topology.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/error.h"
#include "shardwright/core/limits.h"

namespace shardwright {
namespace {

void check_memory(const Topology& topology) {
  const int64_t sizes = std::ssize(topology.memory_bytes);
  if (sizes > 1 && sizes != topology.world_size) {
    refuse("memory lists {} sizes, but world_size is {}; give one size, or one for each rank",
           sizes, topology.world_size);
  }
  for (const int64_t bytes : topology.memory_bytes) {
    if (bytes < 0) refuse("memory is {} bytes, but cannot be negative", bytes);
  }
  if (!(topology.reserve_fraction >= 0 && topology.reserve_fraction < 1)) {
    refuse("reserve_fraction is {}, but must be at least 0 and below 1", topology.reserve_fraction);
  }
  if (topology.reserve_bytes < 0) {
    refuse("reserve_bytes is {}, but cannot be negative", topology.reserve_bytes);
  }
  if (topology.host_memory_bytes.value_or(0) < 0) {
    refuse("host_memory is {} bytes, but cannot be negative", *topology.host_memory_bytes);
  }
}

// The limits keep every sum of costs finite.
void check_costs(const CostConstants& costs) {
  constexpr double kMost = 1e9;
  for (const CostField& field : kCostFields) {
    const std::optional<double> value = costs.*field.member;
    const double least = field.name.ends_with("_gb_per_s") ? 1e-6 : 0;
    if (value && !(*value >= least && *value <= kMost)) {
      refuse("costs.{} is {}, but must be from {} to {}", field.name, *value, least, kMost);
    }
  }
}

}  // namespace

int64_t Topology::capacity_bytes(int rank) const {
  if (memory_bytes.empty()) return kUnlimited;
  const int64_t memory = memory_bytes[memory_bytes.size() == 1 ? 0 : rank];
  const int64_t share = std::llround(static_cast<double>(memory) * reserve_fraction);
  return std::max<int64_t>(memory - share - reserve_bytes, 0);
}

int64_t Topology::resident_row_alignment() const {
  return std::max<int64_t>(row_alignment, compute_device == DeviceType::kCuda ? 16 : 4);
}

Topology complete_topology(Topology topology, int default_world_size) {
  if (topology.world_size == 0) {
    const size_t sizes = topology.memory_bytes.size();
    topology.world_size = sizes > 1 ? static_cast<int>(sizes) : default_world_size;
  }
  if (topology.world_size < 1 || topology.world_size > kMaxWorldSize) {
    refuse("world_size is {}, but must be from 1 to {}", topology.world_size, kMaxWorldSize);
  }
  if (topology.local_world_size < 0) {
    refuse("local_world_size is {}, but must be at least 1", topology.local_world_size);
  }
  if (topology.local_world_size == 0 || topology.local_world_size > topology.world_size) {
    topology.local_world_size = topology.world_size;
  }
  check_memory(topology);
  check_costs(topology.costs);
  const int64_t alignment = topology.row_alignment;
  if (alignment < 0 || alignment > kMaxRowAlignment ||
      std::popcount(static_cast<uint64_t>(alignment)) > 1) {
    refuse("row_alignment is {}, but must be a power of two up to {}", alignment, kMaxRowAlignment);
  }
  if (topology.max_in_flight < 1) {
    refuse("max_in_flight is {}, but must be at least 1", topology.max_in_flight);
  }
  if (!is_output_type(topology.output_dtype)) {
    refuse("output_dtype is {}, but must be fp32, fp16 or bf16", topology.output_dtype);
  }
  return topology;
}

}  // namespace shardwright
