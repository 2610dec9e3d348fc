#include "shardwright/sharding/device/shipments.h"

namespace shardwright {
namespace {

constexpr int64_t kAlignment = 16;

// The replies lie in the routes' order, so those of one shipment are one block.
void place_replies(std::span<GpuRoute> routes, const ShipmentRules& rules) {
  int64_t bytes = 0;
  for (const GpuRoute& route : routes) bytes += round_up(route.reply_bytes(), kAlignment);
  std::byte* next = rules.allocate(bytes);
  for (GpuRoute& route : routes) {
    route.reply = next;
    next += round_up(route.reply_bytes(), kAlignment);
  }
}

// How many of the parcels go with the first.
size_t count_companions(std::span<const GpuParcel> parcels, int64_t room, int64_t label_bytes) {
  size_t count = 0;
  for (int64_t bytes = 0; count < parcels.size(); ++count) {
    const GpuParcel& parcel = parcels[count];
    bytes += label_bytes + parcel.bytes() + parcel.reply_bytes();
    if (parcel.shard->rank != parcels.front().shard->rank || (count > 0 && bytes > room)) break;
  }
  return count;
}

}  // namespace

int64_t Shipment::skew() const {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(back.data()) % kAlignment);
}

Shipments::Shipments(std::span<GpuRoute> routes, const ShipmentRules& rules, const GpuBatch& batch,
                     cuda::Scratch& scratch) {
  if (routes.empty()) return;
  const int64_t label_bytes = rules.label_bytes;
  place_replies(routes, rules);
  int64_t bytes = 0;
  for (const GpuRoute& route : routes) {
    const int64_t room = rules.room_on(route.shard->rank) - label_bytes;
    for (const GpuParcel& parcel : cut_route(route, room, scratch.stream())) {
      bytes += label_bytes + parcels_.emplace_back(parcel).bytes();
    }
  }

  std::byte* next = rules.allocate(bytes);
  for (std::span<GpuParcel> left = parcels_; !left.empty();) {
    const int rank = left.front().shard->rank;
    const std::span<GpuParcel> own =
        left.first(count_companions(left, rules.room_on(rank), label_bytes));
    std::byte* const start = next;
    next += label_bytes * std::ssize(own);
    for (GpuParcel& parcel : own) {
      parcel.message = next;
      next += parcel.bytes();
    }
    shipments_.push_back({rank,
                          own,
                          {start, next},
                          {own.front().reply(), own.back().reply() + own.back().reply_bytes()}});
    left = left.subspan(own.size());
  }
  pack_parcels(parcels_, batch, scratch);
}

}  // namespace shardwright
