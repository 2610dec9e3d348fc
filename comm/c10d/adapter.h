// LibTorch's c10d as a back end. Gloo and NCCL run the same code here.

#pragma once

#include <chrono>
#include <memory>

#include <c10/util/intrusive_ptr.h>

#include "shardwright/comm/communicator.h"

namespace c10d {
class Backend;
class ProcessGroup;
}  // namespace c10d

namespace shardwright {

// `backend` serves buffers on `device`. A rank's piece for itself is copied unless `sends_to_self`,
// with which a test on one GPU reaches NCCL.
std::shared_ptr<Transport> make_transport(const c10::intrusive_ptr<c10d::Backend>& backend,
                                          DeviceId device = {}, bool sends_to_self = false);

// Works over the caller's group: its Gloo back end for host memory, and its NCCL one for the GPU
// that the group is bound to (or else `cuda_index`). While a call is under way, no other thread may
// use the group, and it can carry only one communicator. docs/cuda.md says how to keep NCCL's
// watchdog from ending the process.
std::shared_ptr<Communicator> make_communicator(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                                                std::chrono::milliseconds timeout = kDefaultTimeout,
                                                int cuda_index = 0);

}  // namespace shardwright
