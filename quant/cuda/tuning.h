// The choices that only a measurement on a GPU can settle. None of them changes a result.
//
// The defaults are estimates: no GPU has run the sweep of bench/cuda/sweep.py.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "shardwright/quant/cuda/lookup_kernels.h"

namespace shardwright::cuda {

enum class LookupKind { kGeneral, kPlainBags, kOneIdBags, kLongBags };
constexpr auto enum_names(LookupKind) {
  return std::array{"general", "plain_bags", "one_id_bags", "long_bags"};
}

// docs/cuda.md says what each field decides.
struct Tuning {
  std::optional<LookupKind> kernel;
  BlockShape shape;
  int small_call_bags = 4096;
  int long_bag_ids = 64;
  int ids_per_block = 96;
  int granule_bytes = 2 << 20;
};

// Reads "name=value,name=value". What is not named has its default.
Tuning parse_tuning(std::string_view text);

// At first, what SHARDWRIGHT_GPU_TUNING says.
const Tuning& tuning();

// For sweeps and tests. No other thread may be in a call on a GPU.
void set_tuning(const Tuning& next);

}  // namespace shardwright::cuda
