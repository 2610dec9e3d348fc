// How much of what a model's lookups touch is not in the CPU's cache.
//
// This is Che's approximation of a least-recently-used cache: it holds whatever was touched in the
// last T batches, where T is as large as fits. All tables and outputs compete for it, so T belongs
// to the model. It does not depend on the plan, which keeps the costs of shards additive.

#pragma once

#include <cstdint>

#include "shardwright/core/device.h"
#include "shardwright/core/model.h"
#include "shardwright/core/topology.h"

namespace shardwright {

// The mean over a table's resident rows of `columns`, which start at a line. Rows of 68 bytes touch
// 2 lines; rows of 40 bytes touch 1.5.
double cache_lines_per_row(DataType type, int64_t columns, int64_t row_alignment);

// Immutable, so safe to share between threads.
class CacheModel {
 public:
  // `costs` states every constant. Tables are taken to be spread evenly over the hosts.
  CacheModel(const Model& model, const Topology& topology, const CostConstants& costs);

  // The share of a table's ids that miss, where it serves this many batches in each call.
  double read_miss_share(const TableConfig& table, double batches) const;

  // Outputs go to the same memory in each call, which is still cached if T is at least 1.
  double write_miss_share() const;

 private:
  struct Reads {
    double rows = 0;
    double row_bytes = 0;
    double rows_per_batch = 0;  // That come into the cache: a line also holds a row's neighbours.
    double exponent = 0;
  };

  Reads reads_of(const TableConfig& table) const;

  int64_t batch_size_;
  int64_t row_alignment_;
  double exponent_;
  double window_calls_ = 0;  // T.
  bool misses_are_free_;
};

}  // namespace shardwright
