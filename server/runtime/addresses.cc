#include "shardwright/server/runtime/addresses.h"

#include <netdb.h>

#include <algorithm>
#include <array>
#include <memory>

#include "shardwright/core/error.h"
#include "shardwright/core/text.h"

namespace shardwright::server {

std::vector<Endpoint> resolve_addresses(const Endpoint& endpoint) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(endpoint.host.c_str(), nullptr, &hints, &first); error != 0) {
    refuse("cannot resolve {}: {}", in_quotes(endpoint.host), gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<Endpoint> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> host = {};
    getnameinfo(entry->ai_addr, entry->ai_addrlen, host.data(), host.size(), nullptr, 0,
                NI_NUMERICHOST);
    addresses.push_back({host.data(), endpoint.port});
  }
  std::ranges::stable_partition(
      addresses, [](const Endpoint& address) { return !address.text().starts_with('['); });
  return addresses;
}

}  // namespace shardwright::server
