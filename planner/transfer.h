// The one step of the local search: some or all of a piece goes to another rank, and joins the
// item's piece there if it has one. That moves a shard, cuts one, joins two, or shifts a cut.

#pragma once

#include <cstdint>

#include "shardwright/planner/layout.h"

namespace shardwright::planning {

struct Transfer {
  int item = 0;
  Cut cut = Cut::kWhole;
  Piece source;  // As they are afterwards.
  Piece destination;
  Load source_change;
  Load destination_change;
};

struct TransferRequest {
  int from = 0;
  int to = 0;
  Cut cut = Cut::kWhole;  // The item's own, unless it is whole.
  double share = 1;       // Of the piece. It is rounded to what leaves legal shards.
};

// What the transfer would do. The item must be allowed on the destination.
Transfer price_transfer(const Layout& layout, const Resident& piece,
                        const TransferRequest& request);

// `scratch` only saves an allocation.
void apply_transfer(const Transfer& transfer, Layout& layout, Assignment& scratch);

}  // namespace shardwright::planning
