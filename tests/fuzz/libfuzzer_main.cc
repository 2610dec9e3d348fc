// The entry point for libFuzzer. SHARDWRIGHT_FUZZ_TARGET names the target; tools/fuzz runs them
// all.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iostream>

#include "shardwright/tests/fuzz/targets.h"

namespace shardwright {
namespace {

// Without a name, it lists them and exits.
const FuzzTarget& chosen_target() {
  const char* name = std::getenv("SHARDWRIGHT_FUZZ_TARGET");
  for (const FuzzTarget& target : fuzz_targets()) {
    if (name != nullptr && std::string_view(name) == target.name) return target;
    if (name == nullptr) std::cout << target.name << '\n' << std::flush;
  }
  std::_Exit(name == nullptr ? 0 : 2);
}

}  // namespace
}  // namespace shardwright

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using shardwright::FuzzRun;
  static const FuzzRun run(shardwright::chosen_target());
  const FuzzRun::Outcome outcome = run({reinterpret_cast<const char*>(data), size});
  if (testing::Test::HasFailure()) std::abort();
  return outcome == FuzzRun::Outcome::kSlow ? -1 : 0;  // -1 keeps it out of the corpus.
}
