// A call's routes, packed into as few transfers as the other ranks' buffers allow.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "shardwright/sharding/device/id_router.h"

namespace shardwright {

// One piece of a call, for one rank: a block that goes there, and a block that comes back. Both lie
// on the home GPU.
struct Shipment {
  int rank = 0;
  std::span<const GpuParcel> parcels;
  std::span<std::byte> out;  // Room for a label for each parcel, and then their messages.
  std::span<std::byte> back;

  // A piece may begin in the middle of a reply. So that the types stay aligned, the answering rank
  // writes its block this far past a multiple of 16.
  int64_t skew() const;
};

struct ShipmentRules {
  // A shipment's two blocks take at most this many bytes, unless it is down to a single bag.
  std::function<int64_t(int rank)> room_on;
  // Memory on the home for the blocks, which lasts as long as the call's scratch.
  std::function<std::byte*(int64_t bytes)> allocate;
  int64_t label_bytes = 0;  // A multiple of 8.
};

class Shipments {
 public:
  // Queues the packing, and sets each route's `reply`.
  Shipments(std::span<GpuRoute> routes, const ShipmentRules& rules, const GpuBatch& batch,
            cuda::Scratch& scratch);
  Shipments(const Shipments&) = delete;
  Shipments& operator=(const Shipments&) = delete;

  // By rank.
  const std::vector<Shipment>& all() const { return shipments_; }

 private:
  std::vector<GpuParcel> parcels_;
  std::vector<Shipment> shipments_;
};

}  // namespace shardwright
