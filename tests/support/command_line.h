// Runs the real `shardwright` binary.

#pragma once

#include <string>
#include <vector>

namespace shardwright {

struct CommandResult {
  int exit_code = 0;  // 128 + the signal, if one ended it.
  std::string out;
  std::string err;
};

// No shell reads the arguments. Standard input is empty.
CommandResult run_shardwright(std::vector<std::string> arguments);

}  // namespace shardwright
