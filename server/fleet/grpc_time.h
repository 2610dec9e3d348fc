// gRPC's deadlines on the steady clock.

#pragma once

#include <grpc/support/time.h>

#include "shardwright/server/runtime/options.h"

namespace shardwright::server {

inline gpr_timespec to_timespec(Clock::time_point time) {
  const std::chrono::nanoseconds left = time - Clock::now();
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_nanos(left.count(), GPR_TIMESPAN));
}

}  // namespace shardwright::server
