// What joins two ranks of one host: a ring and some buffers each way, and a Unix socket.
//
// The memory is a memfd, which has no name and takes no room in /dev/shm, and which the kernel
// frees when both processes are gone. It is passed over the socket, whose abstract name is no file
// either, and only between processes of one user. Afterwards the socket wakes a rank that sleeps,
// and tells it when the other has died.

#pragma once

#include <memory>
#include <vector>

#include "shardwright/comm/byte_ring.h"
#include "shardwright/comm/round.h"
#include "shardwright/comm/shared_buffers.h"
#include "shardwright/core/file_descriptor.h"
#include "shardwright/core/fork.h"

namespace shardwright {

// The memory has flags, the two rings, and then the two ranks' buffers.
struct LinkLayout {
  size_t ring_bytes = 0;
  size_t buffer_bytes = 0;  // Pages are taken only as they are needed.

  size_t ring_at(bool first) const;
  size_t buffers_at(bool first) const;
  size_t total_bytes() const { return buffers_at(false) + buffer_bytes; }
};

// For one thread at a time.
class HostLink {
 public:
  // `memory` is a mapping of a file in that layout. One of the two ends `is_first`.
  HostLink(FileDescriptor socket, Memory memory, LinkLayout layout, bool is_first);

  SharedBuffers& buffers() const { return *buffers_; }

  // Moves what it can without waiting, and shortens both by that. Returns whether anything moved.
  bool move(Bytes& send, MutableBytes& receive);

  // To sleep: announce it, try move() once more, and only then wait for socket() to be readable.
  void announce_sleep(bool is_sleeping);
  int socket() const { return socket_.get(); }
  // After such a wait. Returns false if the other rank has hung up.
  bool take_wake_ups();
  void hang_up();

 private:
  std::atomic_ref<uint32_t> sleeps(bool first) const;

  FileDescriptor socket_;
  Memory memory_;
  bool is_first_;
  ByteRing outgoing_;
  ByteRing incoming_;
  std::shared_ptr<SharedBuffers> buffers_;
  // A child that kept the socket open would hide this rank's death.
  const ForkHandler close_in_child_{[this] { socket_ = FileDescriptor(); }};
};

// By rank. A link is null, on both of its ranks, unless they can share memory. A rank that is not
// `willing` has none. Every rank calls this, in the same round.
std::vector<std::unique_ptr<HostLink>> link_host(Round& round, int rank, int world_size,
                                                 bool willing);

}  // namespace shardwright
