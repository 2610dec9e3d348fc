// LibTorch's c10d as a back end. Gloo and NCCL run the same code here.

#pragma once

#include <chrono>
#include <memory>

#include <c10/util/intrusive_ptr.h>

#include "shardwright/comm/communicator.h"
#include "shardwright/comm/rendezvous.h"

namespace c10d {
class Backend;
class ProcessGroup;
class Store;
}  // namespace c10d

namespace shardwright {

// `backend` serves buffers on `device`. A rank's piece for itself is copied unless `sends_to_self`,
// with which a test on one GPU reaches NCCL.
std::shared_ptr<Transport> make_transport(const c10::intrusive_ptr<c10d::Backend>& backend,
                                          DeviceId device = {}, bool sends_to_self = false);

// Over a new NCCL group, as nccl.h makes it. No other group may have used `keys`. Dropping the
// result waits for the other ranks for at most `timeout`.
std::shared_ptr<Transport> make_nccl_transport(const c10::intrusive_ptr<c10d::Store>& keys,
                                               const Rendezvous& rendezvous, int gpu,
                                               std::chrono::milliseconds timeout);

// Works over the caller's group. Every rank must call it. Host memory goes by the group's Gloo back
// end: while a call is under way no other thread may use that, and it can carry only one
// communicator. If the group has NCCL too, the communicator starts an NCCL group of its own through
// the group's store, on the GPU that the group is bound to (or else `cuda_index`).
std::shared_ptr<Communicator> make_communicator(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                                                std::chrono::milliseconds timeout = kDefaultTimeout,
                                                int cuda_index = 0);

}  // namespace shardwright
