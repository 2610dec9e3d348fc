// Which state of which version a front end asks all ranks for. It is a function of what the
// replicas last reported, so front ends agree without talking to each other.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace shardwright::server {

struct HeldState {
  int64_t number = 0;
  uint64_t version = 0;  // The digest of the version as it was loaded.
  uint64_t state = 0;    // The digest of that and its updates.
  int64_t updates = 0;
  bool is_retired = false;

  bool operator==(const HeldState&) const = default;
};

using ReplicaStates = std::vector<HeldState>;
using RankStates = std::vector<ReplicaStates>;  // Of the replicas that answer.

// One that the front end has loaded.
struct RoutedVersion {
  uint64_t digest = 0;
  std::vector<const RankStates*> ranks;  // Those that hold its shards. Never empty.
};

struct Route {
  size_t version = 0;  // Its index.
  HeldState state;
};

// Whether each rank has a replica with that state.
bool is_servable(const RoutedVersion& version, uint64_t state);

// The earlier of `versions` is better,
// and then the state with more updates. It leaves the `current` state only for a better one, and
// only once every replica that has the current one has that too, unless it `is_impatient`.
std::optional<Route> choose_route(std::span<const RoutedVersion> versions,
                                  std::optional<uint64_t> current, bool is_impatient);

}  // namespace shardwright::server
