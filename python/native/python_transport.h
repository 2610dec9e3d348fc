// A back end that calls into Python, and so into the caller's own torch.distributed.

#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "shardwright/comm/communicator.h"

namespace shardwright::python {

// _native.ProcessGroup.
struct ProcessGroup {
  std::shared_ptr<Communicator> communicator;
};

// Wraps a _native._Transport. Make it with the GIL, and call it without.
std::shared_ptr<Transport> make_transport(nanobind::handle transport);

}  // namespace shardwright::python
