// Where the processes of a group find each other, as torchrun tells them.

#pragma once

#include <optional>
#include <string>

namespace shardwright {

struct Rendezvous {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;  // Among the ranks on this host.
  std::string master_address;
  int master_port = 0;
  bool launcher_hosts_store = false;  // Otherwise rank 0 does.
  std::string attempt;  // This node's count of restarts. Joining does not depend on it.
  std::optional<int> listening_socket;  // For rank 0's store, which takes it over.
};

// Whether RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT are all set.
bool launched_as_rank();

// Reads those, and LOCAL_RANK, TORCHELASTIC_USE_AGENT_STORE, TORCHELASTIC_RESTART_COUNT and
// SHARDWRIGHT_LISTEN_FD where they are set. Refuses a missing or malformed one by name.
Rendezvous rendezvous_from_environment();

// LOCAL_WORLD_SIZE, if it is a sound count and WORLD_SIZE says that it is about a group this large.
std::optional<int> launcher_ranks_on_host(int world_size);

}  // namespace shardwright
