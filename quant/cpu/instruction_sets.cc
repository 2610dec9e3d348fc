#include "shardwright/quant/cpu/instruction_sets.h"

#include <fmt/ranges.h>

#include "shardwright/core/error.h"
#include "shardwright/core/text.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/cpu/instruction_sets.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

namespace shardwright::HWY_NAMESPACE {
int64_t target() { return HWY_TARGET; }
bool has_fma() { return HWY_NATIVE_FMA != 0; }
}  // namespace shardwright::HWY_NAMESPACE

#if HWY_ONCE
namespace shardwright {
namespace {

HWY_EXPORT(target);
HWY_EXPORT(has_fma);

// Read once, since forcing a target hides the others from Highway.
const std::vector<int64_t>& supported_targets() {
  static const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  return targets;
}

}  // namespace

std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> names;
  for (const int64_t supported : supported_targets())
    names.emplace_back(hwy::TargetName(supported));
  return names;
}

std::string active_instruction_set() { return hwy::TargetName(HWY_DYNAMIC_DISPATCH(target)()); }

bool kernels_fuse_multiply_add() { return HWY_DYNAMIC_DISPATCH(has_fma)(); }

void force_instruction_set(const std::string& name) {
  for (const int64_t supported : supported_targets()) {
    if (equal_ignoring_case(name, hwy::TargetName(supported))) {
      return hwy::SetSupportedTargetsForTest(supported);
    }
  }
  refuse("instruction set {} is not one of this CPU's: {}", in_quotes(name),
         fmt::join(supported_instruction_sets(), ", "));
}

}  // namespace shardwright
#endif
