// What the fuzzers run: every parser of ours, and the checks of a peer's message. Whatever a target
// accepts is put to use. An input must be refused with a printable message, or give the right
// answer.

#pragma once

#include <filesystem>
#include <span>
#include <string_view>

#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {

struct FuzzTarget {
  const char* name;  // Of the file that it reads. Its seeds lie in tests/fuzz/seeds/<name>/.
  // Returns false for a valid input that is slow to read, as all its changed copies would be.
  bool (*use)(const std::filesystem::path& file);
};

std::span<const FuzzTarget> fuzz_targets();

// Runs a target in a folder that has the other files of format version 1. Faults are test failures.
class FuzzRun {
 public:
  explicit FuzzRun(const FuzzTarget& target);

  enum class Outcome { kAccepted, kRefused, kSlow };
  Outcome operator()(std::string_view bytes) const;

 private:
  FuzzTarget target_;
  ScratchFolder folder_;
};

}  // namespace shardwright
