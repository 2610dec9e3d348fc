// A shard server's side of shards.proto. A front end that holds rank 0's shards uses it for those.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "shardwright/server/fleet/routing.h"
#include "shardwright/server/model/repository.h"
#include "shardwright/server/runtime/buffer_budget.h"

namespace shardwright::server {

inline constexpr const char* kCheckMethod = "/shardwright.shards.v1.Shards/Check";
inline constexpr const char* kLookupMethod = "/shardwright.shards.v1.Shards/Lookup";

// Any thread may call. Its arguments must outlive it.
class ShardEndpoint {
 public:
  ShardEndpoint(const ServerOptions& options, Repository& repository)
      : options_(options), repository_(repository) {}

  ReplicaStates states() const;
  // Renews the state's lease, or else asks for its version to be loaded.
  void keep(const HeldState& wanted) const;
  // Returns false if no version has the state.
  bool serve(uint64_t state, const ShardRequest& request) const;

  // The same, with serialized messages. `memory` grows to take the response.
  std::string check(std::string_view request, bool is_draining) const;
  std::string look_up(std::string_view request, Reservation& memory) const;
  // Whether a lookup may wait for a disk.
  bool reads_files() const;

 private:
  const ServerOptions& options_;
  Repository& repository_;
};

}  // namespace shardwright::server
