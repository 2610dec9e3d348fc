#pragma once

#include <memory>

#include "shardwright/comm/transport.h"

namespace shardwright {

// Stands in for NCCL: it moves a GPU's memory by way of the host. Like NCCL it has a stream of its
// own, and this one waits for no other.
std::shared_ptr<Transport> via_host(std::shared_ptr<Transport> host, int gpu);

}  // namespace shardwright
