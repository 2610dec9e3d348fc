// Joins a group through Python's torch.distributed.

#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <memory>

#include "shardwright/comm/communicator.h"

namespace shardwright::python {

// As join_group(), from the environment. make_join(rank, world size, seconds) returns a
// _native._Join. Call this without the GIL.
std::shared_ptr<Communicator> join_through(nanobind::handle make_join,
                                           std::chrono::milliseconds timeout);

}  // namespace shardwright::python
