// Runs a test's body once for each rank of a group on GPUs. Which kind of group is chosen by
// linking: threads that share the GPUs, or processes with NCCL between them.

#pragma once

#include <functional>
#include <memory>

#include "shardwright/comm/communicator.h"

namespace shardwright {

// 0 if there is no GPU.
int most_gpu_ranks();

// Connecting counts against the timeout too.
std::chrono::milliseconds shortest_safe_timeout();

// The communicators have not yet had connect_gpu().
void run_gpu_ranks(int world_size, std::chrono::milliseconds timeout,
                   const std::function<void(const std::shared_ptr<Communicator>&)>& body);

}  // namespace shardwright
