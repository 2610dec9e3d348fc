#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "shardwright/comm/threads/thread_group.h"
#include "shardwright/quant/cuda/gpu.h"
#include "shardwright/tests/cuda/gpu_group.h"
#include "shardwright/tests/cuda/via_host.h"

namespace shardwright {

int most_gpu_ranks() { return cuda::gpu_count() == 0 ? 0 : 8; }

std::chrono::milliseconds shortest_safe_timeout() { return std::chrono::seconds(2); }

void run_gpu_ranks(int world_size, std::chrono::milliseconds timeout,
                   const std::function<void(const std::shared_ptr<Communicator>&)>& body) {
  const std::vector<std::shared_ptr<Transport>> hosts = make_thread_group(world_size);
  std::vector<std::jthread> threads;
  threads.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    threads.emplace_back([&, rank] {
      SCOPED_TRACE("rank " + std::to_string(rank));
      const auto make_cuda = [&](std::optional<int> gpu) {
        return via_host(hosts[rank], gpu.value_or(rank % cuda::gpu_count()));
      };
      EXPECT_NO_THROW(body(std::make_shared<Communicator>(
          Backends{.cpu = hosts[rank], .make_cuda = make_cuda}, timeout)));
    });
  }
}

}  // namespace shardwright
