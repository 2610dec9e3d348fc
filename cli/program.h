#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardwright/comm/communicator.h"

namespace shardwright::cli {

class Command;

// As in pyproject.toml. A test of the wheel compares the two.
inline constexpr const char* kVersion = "0.1.0";

// How a program becomes one of several ranks, or the server.
struct RankSupport {
  // Joins the group that the environment describes. Empty in a program that cannot.
  std::function<std::shared_ptr<Communicator>(std::chrono::milliseconds timeout)> join;
  // What starts a program that can, before its arguments. Empty: `shardwright-rank`, beside this
  // one.
  std::vector<std::string> rank_program;
  // The program that has `serve`. Empty: `shardwright-serve`, beside this one.
  std::string serve_program;
};

// The whole `shardwright` command. `arguments` starts with its name. Returns the exit code.
int run_program(std::span<const char* const> arguments, const RankSupport& support = {});

// The same in the one program that has `serve`. The others hand over to it.
int run_program(std::span<const char* const> arguments, const RankSupport& support,
                std::unique_ptr<Command> serve);

}  // namespace shardwright::cli
