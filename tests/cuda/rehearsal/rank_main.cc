// shardwright-rank, with emulated GPUs whose memory travels over Gloo.

#include <iostream>

#include "shardwright/cli/program.h"
#include "shardwright/comm/c10d/join.h"
#include "shardwright/tests/cuda/via_host.h"

namespace shardwright {
namespace {

std::shared_ptr<Communicator> join(std::chrono::milliseconds timeout) {
  std::cout.rdbuf(nullptr);
  const Rendezvous at = rendezvous_from_environment();
  const std::shared_ptr<Communicator> joined = join_group(at, timeout);
  const std::shared_ptr<Transport> gloo(joined, &joined->backend_for({}));
  const auto make_cuda = [gloo, usual = at.local_rank](std::optional<int> gpu) {
    return via_host(gloo, gpu.value_or(usual));
  };
  return std::make_shared<Communicator>(Backends{.cpu = gloo, .make_cuda = make_cuda}, timeout);
}

}  // namespace
}  // namespace shardwright

int main(int argc, char** argv) {
  return shardwright::cli::run_program({argv, static_cast<size_t>(argc)}, {shardwright::join});
}
