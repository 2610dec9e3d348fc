// Forms a group of processes over c10d's TCP store and Gloo, and on demand NCCL. None of them
// authenticates or encrypts, so a group belongs on a trusted network.

#pragma once

#include <chrono>
#include <memory>

#include "shardwright/comm/communicator.h"
#include "shardwright/comm/rendezvous.h"

namespace shardwright {

// Returns once every rank has joined. Otherwise it throws ErrorKind::kUnavailable within twice the
// timeout, naming the ranks that are missing.
//
// A rank listens on the interface in GLOO_SOCKET_IFNAME, or else on the address by which it reaches
// the master. If the master is "localhost" or a loopback address, nothing listens anywhere else.
std::shared_ptr<Communicator> join_group(
    const Rendezvous& rendezvous = rendezvous_from_environment(),
    std::chrono::milliseconds timeout = kDefaultTimeout);

}  // namespace shardwright
