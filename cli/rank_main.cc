// `shardwright` hands over to this program to be one of several ranks, and so itself starts at
// once, without LibTorch.

#include <iostream>

#include "shardwright/cli/program.h"
#include "shardwright/comm/c10d/join.h"

int main(int argc, char** argv) {
  const auto join = [](std::chrono::milliseconds timeout) {
    std::cout.rdbuf(nullptr);  // Gloo greets on it. Commands write through stdio.
    return shardwright::join_group(shardwright::rendezvous_from_environment(), timeout);
  };
  return shardwright::cli::run_program({argv, static_cast<size_t>(argc)}, {join});
}
