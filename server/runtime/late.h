#pragma once

#include "shardwright/core/deadline.h"
#include "shardwright/core/read_error.h"
#include "shardwright/server/protocol/status.h"

namespace shardwright::server {

// Runs a lookup. If the engine gives up because this thread's deadline has passed, the request is
// late, and no row is known to be unreadable.
template <typename LookUp>
auto within_deadline(const LookUp& look_up) {
  try {
    return look_up();
  } catch (const ReadError& error) {
    if (Deadline::clock::now() < current_deadline()) throw;
    reject(Code::kLate, "{}", error.what());
  }
}

}  // namespace shardwright::server
