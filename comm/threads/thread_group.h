// A back end whose ranks are threads of one process.

#pragma once

#include <memory>
#include <vector>

#include "shardwright/comm/transport.h"

namespace shardwright {

// One transport for each rank, over host memory. Destroying one is, to the others, its rank dying.
std::vector<std::shared_ptr<Transport>> make_thread_group(int world_size);

}  // namespace shardwright
