// Runs the real `shardwright` binary.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardwright {

struct CommandResult {
  int exit_code = 0;  // 128 + the signal, if one ended it.
  std::string out;
  std::string err;
};

// Caps on the command's process. 0 is none.
struct ProcessLimits {
  int64_t address_space_bytes = 0;  // Ignored under a sanitizer, which reserves terabytes.
  int64_t file_bytes = 0;
};

// No shell reads the arguments. Standard input is empty.
CommandResult run_shardwright(std::vector<std::string> arguments, const ProcessLimits& limits = {});

}  // namespace shardwright
