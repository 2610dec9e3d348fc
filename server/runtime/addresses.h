// Host names, and what they stand for.

#pragma once

#include <vector>

#include "shardwright/server/runtime/options.h"

namespace shardwright::server {

// Numeric, and IPv4 first. Throws if the name has none.
std::vector<Endpoint> resolve_addresses(const Endpoint& endpoint);

// For a numeric address.
inline bool is_loopback(const Endpoint& address) {
  return address.host.starts_with("127.") || address.host == "::1";
}

}  // namespace shardwright::server
