// Takes row updates to the ranks that hold the rows, and has all of them write or none.

#pragma once

#include <exception>

#include "shardwright/comm/round.h"
#include "shardwright/sharding/store/live_weights.h"

namespace shardwright {

// Every rank calls it, while no request runs. `own` is null on one that brings no update, and
// `error` is why its update is no good. Several updates are written in rank order, as one
// change; equal ones travel once.
ChangeReport share_rows(Communicator& communicator, const std::vector<RowUpdate>* own,
                        std::exception_ptr error, LiveWeights& live);

}  // namespace shardwright
