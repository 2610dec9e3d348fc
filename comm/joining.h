// The steps by which processes form a group, whether LibTorch or Python's torch.distributed carries
// them out. comm/c10d/join.h has the contract.

#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "shardwright/comm/communicator.h"
#include "shardwright/comm/rendezvous.h"
#include "shardwright/comm/roll_call.h"

namespace shardwright {

struct StoreAddress {
  std::string host;
  int port = 0;
  bool is_server = false;
  std::optional<int> listening_socket;  // The server takes it over.
};

struct GroupAddress {
  std::string prefix;  // Of the group's keys in the store.
  // Where this rank listens: on an interface or, if that is empty, on an address.
  std::string interface;
  std::string address;
};

// For one join, on one thread. A failure is a std::exception.
class JoinBackend {
 public:
  virtual ~JoinBackend() = default;

  // Replaces any store that it opened before.
  virtual KeyValueStore& open_store(const StoreAddress& address) = 0;
  // Connects to the other ranks through that store, which the result keeps open.
  virtual Backends connect(const GroupAddress& address) = 0;
};

// If the join stalls, a thread is left behind, which keeps `backend`.
std::shared_ptr<Communicator> join_with(const std::shared_ptr<JoinBackend>& backend,
                                        const Rendezvous& rendezvous,
                                        std::chrono::milliseconds timeout);

// If the master is a loopback address, tells NCCL to listen only there, unless the user has chosen.
void keep_nccl_on_loopback(const Rendezvous& rendezvous);

}  // namespace shardwright
