// A back end that moves bytes through shared memory within a host, and leaves the rest to another.

#pragma once

#include <memory>
#include <vector>

#include "shardwright/comm/host_link.h"

namespace shardwright {

// `links` are from link_host(). `network` is for host memory, and carries the ranks that have none.
std::shared_ptr<Transport> make_shared_memory_transport(
    std::shared_ptr<Transport> network, std::vector<std::unique_ptr<HostLink>> links);

}  // namespace shardwright
