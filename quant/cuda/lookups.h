// Chooses a kernel for each lookup, and launches them.

#pragma once

#include <cstdint>
#include <vector>

#include "shardwright/quant/cuda/row_caches.h"
#include "shardwright/quant/cuda/scratch.h"
#include "shardwright/quant/cuda/tuning.h"

namespace shardwright::cuda {

// The lookups of one call on one GPU. They take one upload, and a launch for each kernel chosen.
class Lookups {
 public:
  // `caches` may be null if no task's shard has a cache.
  explicit Lookups(RowCaches* caches = nullptr) : caches_(caches) {}

  // `ids_per_bag` is an estimate, which only steers the choice.
  void add(const LookupTask& task, double ids_per_bag);

  // `faults` may be null if no task has an `output`.
  void launch(Scratch& scratch, Faults* faults = nullptr, ReloadGuard guard = {}) const;

 private:
  struct Entry {
    LookupTask task;
    double ids_per_bag = 0;
  };

  RowCaches* caches_;
  std::vector<Entry> entries_;
  int64_t bags_ = 0;
};

// Whether a call of so many bags leaves the GPU waiting for memory, however it is cut.
bool is_small_call(int64_t bags);

// For LongBagsKernel and SmallCallKernel.
int bags_per_block(int columns, double ids_per_bag);

}  // namespace shardwright::cuda
