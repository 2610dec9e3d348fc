// Every way of serving: each device, with each client. Ranks are threads, and GPUs are emulated.

#pragma once

#include <functional>
#include <memory>
#include <ostream>
#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "shardwright/comm/communicator.h"
#include "shardwright/comm/threads/thread_group.h"
#include "shardwright/inference/shard.h"
#include "shardwright/tests/cuda/via_host.h"

namespace shardwright {

inline constexpr int kRanks = 3;

struct Way {
  DeviceType device;
  Serving serving;

  bool is_group() const { return serving != Serving::kLocal; }
  // How many ranks have batches, counting from rank 0.
  int callers() const { return !is_group() || serving == Serving::kFrontEnd ? 1 : kRanks; }
};

inline void PrintTo(const Way& way, std::ostream* out) {
  *out << name_of(way.device) << "_" << name_of(way.serving);
}

inline std::vector<Way> every_way() {
  std::vector<Way> ways;
  for (const DeviceType device : {DeviceType::kCpu, DeviceType::kCuda}) {
    for (const Serving serving :
         {Serving::kLocal, Serving::kPerRank, Serving::kFrontEnd, Serving::kSameBatch}) {
      ways.push_back({device, serving});
    }
  }
  return ways;
}

using Transports = std::vector<std::shared_ptr<Transport>>;

// Calls body(rank, options) for each process that this way of serving would have.
inline void run_processes(const Way& way, const std::function<void(int, ShardOptions)>& body,
                          Transports hosts = make_thread_group(kRanks)) {
  ShardOptions options{
      {.world_size = kRanks, .compute_device = way.device, .serving = way.serving}};
  options.runtime.threads = 1;
  if (!way.is_group()) return body(0, options);
  std::vector<std::jthread> threads;
  threads.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    threads.emplace_back([&, rank, own = options]() mutable {
      SCOPED_TRACE("rank " + std::to_string(rank));
      // The other ranks notice when it is dropped.
      const std::shared_ptr<Transport> host = std::move(hosts[rank]);
      const auto make_cuda = [&](std::optional<int> gpu) {
        return via_host(host, gpu.value_or(rank));
      };
      own.runtime.group.communicator = std::make_shared<Communicator>(
          Backends{.cpu = host, .make_cuda = make_cuda}, std::chrono::seconds(60));
      EXPECT_NO_THROW(body(rank, std::move(own)));
    });
  }
}

}  // namespace shardwright
