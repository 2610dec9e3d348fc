// Checks the views of one collective, and presents them to a back end as contiguous bytes.

#pragma once

#include <span>
#include <vector>

#include "shardwright/comm/communicator.h"

namespace shardwright {

class Packing {
 public:
  // Refuses malformed views, outputs that overlap, mixed devices, and a device with no back end.
  // Copies an input only if it is strided or lies where a back end will write.
  Packing(const Communicator& communicator, std::span<const TensorView> send,
          std::span<const MutableTensorView> receive);

  DeviceId device() const { return transport_ != nullptr ? transport_->device() : DeviceId{}; }
  std::span<const Bytes> send() const { return send_; }
  std::span<const MutableBytes> receive() const { return receive_; }

  // Fills receive() from the outputs, for a collective that works in place.
  void read_outputs() const;
  // Fills the strided outputs from receive().
  void write_back() const;

 private:
  struct StandIn {
    MutableTensorView packed;
    MutableTensorView output;
  };

  MutableTensorView allocate_like(const TensorView& view);

  Transport* transport_ = nullptr;  // None if no view has a device.
  std::vector<Bytes> send_;
  std::vector<MutableBytes> receive_;
  std::vector<StandIn> stand_ins_;
  std::vector<Memory> memory_;
};

}  // namespace shardwright
