#include "shardwright/sharding/device/peer_lookups.h"

#include "shardwright/core/error.h"

namespace shardwright {

PeerLookups::~PeerLookups() {
  try {
    join();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): an earlier error is on its way up.
  }
}

void PeerLookups::start(std::span<GpuRoute> routes, const GpuBatch& batch) {
  const Shipments shipments(
      routes, [&](int rank) { return ranks_.at(rank).buffer_bytes; }, 0, batch, home_);
  for (const Shipment& shipment : shipments.all()) answer(shipment);
}

void PeerLookups::answer(const Shipment& shipment) {
  GpuRank& peer = ranks_.at(shipment.rank);
  const std::lock_guard turn(peer.turn);
  cuda::Stream& stream = *peer.stream;
  if (busy_.empty() || busy_.back() != &peer) {
    busy_.push_back(&peer);
    stream.wait_for(home_.stream());
  }
  const int home = home_.device().index;
  const int here = peer.gpu.id().index;
  cuda::Scratch scratch(stream);
  std::byte* const in = scratch.bytes(std::ssize(shipment.out));
  std::byte* const back =
      scratch.bytes(shipment.skew() + std::ssize(shipment.back)) + shipment.skew();
  cuda::TaskList<cuda::LookupTask> tasks;
  for (const GpuParcel& parcel : shipment.parcels) {
    tasks.add(parcel.lookup(in + (parcel.message - shipment.out.data()),
                            back + (parcel.reply() - shipment.back.data())));
  }
  stream.copy({here, in}, {home, shipment.out.data()}, std::ssize(shipment.out));
  stream.launch(cuda::LookupKernel{tasks.upload(scratch)});
  stream.copy({home, shipment.back.data()}, {here, back}, std::ssize(shipment.back));
}

void PeerLookups::join() {
  for (; !busy_.empty(); busy_.pop_back()) home_.stream().wait_for(*busy_.back()->stream);
}

}  // namespace shardwright
