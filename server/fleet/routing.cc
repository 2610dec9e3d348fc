#include "shardwright/server/fleet/routing.h"

#include <algorithm>
#include <tuple>

namespace shardwright::server {
namespace {

bool has(const ReplicaStates& replica, uint64_t state) {
  return std::ranges::find(replica, state, &HeldState::state) != replica.end();
}

bool loses_no_replica(const RoutedVersion& version, uint64_t current, uint64_t next) {
  return std::ranges::all_of(version.ranks, [&](const RankStates* rank) {
    return std::ranges::all_of(*rank, [&](const ReplicaStates& replica) {
      return !has(replica, current) || has(replica, next);
    });
  });
}

// The best first. A state is retired only if every replica of the first rank that has it says so.
std::vector<Route> list_routes(std::span<const RoutedVersion> versions) {
  std::vector<Route> routes;
  for (size_t v = 0; v < versions.size(); ++v) {
    for (const ReplicaStates& replica : *versions[v].ranks.front()) {
      for (const HeldState& state : replica) {
        if (state.version == versions[v].digest) routes.push_back({v, state});
      }
    }
  }
  std::ranges::sort(routes, {}, [](const Route& route) {
    return std::tuple(route.version, route.state.is_retired, -route.state.updates,
                      route.state.state);
  });
  return routes;
}

}  // namespace

bool is_servable(const RoutedVersion& version, uint64_t state) {
  return std::ranges::all_of(version.ranks, [&](const RankStates* rank) {
    return std::ranges::any_of(*rank,
                               [&](const ReplicaStates& replica) { return has(replica, state); });
  });
}

std::optional<Route> choose_route(std::span<const RoutedVersion> versions,
                                  std::optional<uint64_t> current, bool is_impatient) {
  std::optional<Route> best;
  for (const Route& route : list_routes(versions)) {
    const RoutedVersion& version = versions[route.version];
    if (!is_servable(version, route.state.state)) continue;
    if (is_impatient || !current || loses_no_replica(version, *current, route.state.state))
      return route;
    if (!best) best = route;
  }
  return best;
}

}  // namespace shardwright::server
