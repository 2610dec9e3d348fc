// Everything about a request that does not depend on its batch, worked out once: which stripe
// answers which feature, and the columns that it writes.

#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "shardwright/sharding/store/resident_weights.h"
#include "shardwright/sharding/types/outputs.h"

namespace shardwright {

struct Lookup {
  const ColumnBlock* stripe = nullptr;
  size_t feature = 0;  // In Schedule::features.
  size_t matrix = 0;
  int64_t output_offset_bytes = 0;  // Within a row of the matrix.
  int64_t output_bytes = 0;
  Pooling pooling = Pooling::kSum;
  bool uses_batch_weights = false;
  bool counts_bad_ids = false;  // False if another lookup reads the same ids for the same table.
  std::span<const float> position_weights;
  // Rough, and only for sharing work among threads.
  float id_cost_ns = 0;
  float row_cost_ns = 0;
};

// What one output asks of a batch.
struct Demand {
  const ResidentTable* table = nullptr;
  size_t output = 0;   // In OutputLayout::outputs.
  size_t feature = 0;  // In Schedule::features.
  bool needs_weights = false;
  int64_t longest_bag = kUnlimited;
};

// Never changes once built. It keeps the weights that it points into alive.
struct Schedule {
  std::shared_ptr<const ResidentWeights> weights;
  std::shared_ptr<const OutputLayout> layout;
  std::vector<std::string_view> features;            // The keys that a batch must have.
  std::vector<Demand> demands;                       // In the layout's order, whatever the plan.
  std::vector<std::vector<size_t>> matrix_features;  // The feature of each slot of each matrix.
  std::vector<Lookup> lookups;                       // In the stripes that are at hand.
};

// Rough, and only for sharing work among threads: reading one stored row, and writing one output
// row.
float id_cost_ns(const ResidentColumns& table);
float row_cost_ns(int64_t output_bytes);

Schedule make_schedule(std::shared_ptr<const ResidentWeights> weights, OutputLayout layout);

}  // namespace shardwright
