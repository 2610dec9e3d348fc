#pragma once

#include <vector>

#include "shardwright/quant/cuda/tuning.h"

namespace shardwright::cuda {

// Holds while it lives.
class WithTuning {
 public:
  explicit WithTuning(Tuning next) {
    next.granule_bytes = before_.granule_bytes;  // A run under compute-sanitizer has its own.
    set_tuning(next);
  }
  ~WithTuning() { set_tuning(before_); }
  WithTuning(const WithTuning&) = delete;
  WithTuning& operator=(const WithTuning&) = delete;

 private:
  const Tuning before_ = tuning();
};

// Each asks for one of the compiled kernels, apart from those of small calls.
inline std::vector<Tuning> every_lookup_kernel() {
  std::vector<Tuning> all = {{LookupKind::kGeneral}, {LookupKind::kLongBags}};
  for (const LookupKind kind : {LookupKind::kPlainBags, LookupKind::kOneIdBags}) {
    for (const BlockShape shape : {BlockShape{128, 4}, {128, 2}, {256, 4}, {256, 2}}) {
      all.push_back({kind, shape});
    }
  }
  return all;
}

}  // namespace shardwright::cuda
