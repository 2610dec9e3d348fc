#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "shardwright/comm/c10d/adapter.h"
#include "shardwright/comm/c10d/join.h"
#include "shardwright/comm/c10d/nccl.h"
#include "shardwright/quant/cuda/gpu.h"
#include "shardwright/tests/cuda/gpu_group.h"
#include "shardwright/tests/support/test_group.h"

namespace shardwright {

namespace {

// A child cannot use CUDA once its parent has, so even counting is left to one.
int count_gpus() {
  static const int count = [] {
    const pid_t child = fork();
    if (child == 0) _exit(cuda::gpu_count());
    int status = 0;
    EXPECT_TRUE(waitpid(child, &status, 0) == child && WIFEXITED(status));
    return WEXITSTATUS(status);
  }();
  return count;
}

// NCCL refuses two ranks on one GPU only if it takes them for one host. Told otherwise, they talk
// over sockets, which tests answers and failures, but not speed.
Rendezvous on_the_first_gpu(Rendezvous at) {
  setenv("NCCL_HOSTID", ("rank" + std::to_string(at.rank)).c_str(), 1);
  setenv("NCCL_NET", "Socket", 1);
  at.local_rank = 0;
  return at;
}

}  // namespace

int most_gpu_ranks() { return count_gpus() == 1 ? 2 : count_gpus(); }

std::chrono::milliseconds shortest_safe_timeout() { return std::chrono::seconds(30); }

void run_gpu_ranks(int world_size, std::chrono::milliseconds timeout,
                   const std::function<void(const std::shared_ptr<Communicator>&)>& body) {
  const int gpus = count_gpus();
  fork_ranks(world_size, [&](const Rendezvous& at) {
    if (world_size > 1) {
      return body(join_group(world_size > gpus ? on_the_first_gpu(at) : at, timeout));
    }
    // A lone rank has only NCCL, and sends itself everything through it, headers included.
    const auto nccl = make_nccl_backend(c10::make_intrusive<c10d::HashStore>(), at, 0, timeout);
    body(std::make_shared<Communicator>(
        Backends{.cuda = make_transport(nccl, {DeviceType::kCuda, 0}, /*sends_to_self=*/true)},
        timeout));
  });
}

}  // namespace shardwright
