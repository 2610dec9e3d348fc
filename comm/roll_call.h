// Gives the ranks of a new group keys of their own, in a store that earlier groups may have used.
//
// No count can tell one group's keys from another's: torchrun counts restarts on each node alone.
// So each rank posts a random token, and takes only the prefix that rank 0 publishes under that
// token.

#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shardwright/comm/transport.h"

namespace shardwright {

// Such as c10d's TCP store. No call waits for a key. Each throws a std::exception if the store has
// gone away.
class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> get(const std::string& key) = 0;
  // Adds 1 to a count that starts at 0, and returns it.
  virtual int64_t increment(const std::string& key) = 0;
};

// Every rank calls it. Once all have, it returns the same new prefix on each. Otherwise it throws
// at the deadline, naming the ranks that are missing.
std::string call_the_roll(KeyValueStore& store, int rank, int world_size, Deadline deadline);

}  // namespace shardwright
