// Work that every rank does by itself, and that may take longer than the timeout.

#pragma once

#include <functional>
#include <string_view>

#include "shardwright/comm/communicator.h"

namespace shardwright {

// Throws if the work has become pointless because another rank has failed. Any thread may call it.
using GiveUpCheck = std::function<void()>;

// Runs `work` on the calling thread while another keeps in touch with the group, so that a slow
// rank is waited for and a dead one is noticed. Returns when all ranks have finished. If any
// throws, all do. The work must not use the communicator.
void together(Communicator& communicator, std::string_view operation,
              const std::function<void(const GiveUpCheck&)>& work);

// How often a rank that others are waiting for shows that it is alive.
std::chrono::milliseconds heartbeat_interval(const Communicator& communicator);

}  // namespace shardwright
