#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardwright/comm/communicator.h"

namespace shardwright::cli {

// How a program becomes one of several ranks.
struct RankSupport {
  // Joins the group that the environment describes. Empty in a program that cannot.
  std::function<std::shared_ptr<Communicator>(std::chrono::milliseconds timeout)> join;
  // What starts a program that can, before its arguments. Empty: `shardwright-rank`, beside this
  // one.
  std::vector<std::string> rank_program;
};

// The whole `shardwright` command. `arguments` starts with its name. Returns the exit code.
int run_program(std::span<const char* const> arguments, const RankSupport& support = {});

}  // namespace shardwright::cli
