// What a back end provides. Arguments arrive checked and contiguous, and the ranks have already
// agreed on their sizes; see Communicator.
//
// One thread calls a transport at a time, though not always the same one. When a call returns or
// throws, the transport has let go of the caller's memory. After it throws it is not called again.

#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <span>

#include "shardwright/core/deadline.h"
#include "shardwright/core/device.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

// The memory of a contiguous view.
template <typename Byte>
std::span<Byte> bytes_of(const BasicTensorView<Byte>& view) {
  return {view.data, static_cast<size_t>(view.size_bytes())};
}

class SharedBuffers;

class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int world_size() const = 0;

  // Where the buffers lie that it moves.
  virtual DeviceId device() const { return {}; }

  // Sends send[r] to rank r and fills receive[r] from it, for every rank, this one included. An
  // empty piece involves nobody. A failure should name the rank that did not answer.
  virtual void exchange(std::span<const Bytes> send, std::span<const MutableBytes> receive,
                        Deadline deadline) = 0;

  // The group is broken, so do not count on the other ranks when closing.
  virtual void give_up() noexcept {}

  // Whether the ranks are processes, so that those of one host should share memory instead.
  virtual bool joins_processes() const { return false; }

  // Null unless it shares memory with that rank. Any thread may call this.
  virtual SharedBuffers* buffers_shared_with(int /*rank*/) const { return nullptr; }

  // The rest have defaults for host memory.

  // Replaces a vector that is not empty by its sum over the ranks, the same bits on all of them.
  virtual void all_reduce(const MutableTensorView& values, Deadline deadline);

  virtual Memory allocate(int64_t bytes);

  // With any strides, within device() or between it and the host.
  virtual void copy(const TensorView& from, const MutableTensorView& to);
};

// Moves host memory by way of a transport for another device.
std::shared_ptr<Transport> staged_through(std::shared_ptr<Transport> device_transport);

}  // namespace shardwright
