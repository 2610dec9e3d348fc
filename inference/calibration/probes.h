// The made-up models that calibration times. The tables of one are all alike, and between them the
// probes vary each thing that the cost model prices.

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shardwright/core/model.h"
#include "shardwright/core/plan.h"
#include "shardwright/core/topology.h"
#include "shardwright/sharding/sharded_model.h"

namespace shardwright {

struct Probe {
  int tables = 25;  // Odd, so that the rows of the output do not all compete for a few cache sets.
  int64_t rows = 500;
  int64_t dim = 0;
  DataType type = DataType::kInt8;
  double pooling_factor = 1;
  int64_t batch_size = 256;
  bool row_wise = false;         // Each table on two ranks. Otherwise ranks take turns to hold one.
  std::optional<int> only_rank;  // Holds every table.
  Topology topology = complete_topology({.world_size = 2});

  Model model() const;
  Placement placement() const;

  // With weights that are quick to make, and of no interest.
  ShardedModel load(const RuntimeOptions& options) const;

  // The planner's prediction under these constants.
  double predicted_ms(const CostConstants& costs) const;
};

// For one thread of one process. The largest takes about 400 MB.
std::vector<Probe> lookup_probes();

// For one GPU, whose batches must be large for its kernels to outweigh their launches.
std::vector<Probe> gpu_lookup_probes();

// For a group of two or more processes. Their tables stay in cache, so that messages dominate.
std::vector<Probe> message_probes(int world_size, int local_world_size,
                                  DeviceType device = DeviceType::kCpu);

}  // namespace shardwright
