// Starts c10d's NCCL back end. Without --config=cuda, no_nccl.cc stands in for it.

#pragma once

#include <chrono>

#include <c10/util/intrusive_ptr.h>

#include "shardwright/comm/rendezvous.h"

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace shardwright {

bool has_nccl();

// Talks to nobody yet. The result has no watchdog thread, so a timeout or a failure is an exception
// from wait() and not the end of the process. If the master is a loopback address, NCCL listens
// only there too.
c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                    const Rendezvous& rendezvous, int gpu,
                                                    std::chrono::milliseconds timeout);

}  // namespace shardwright
