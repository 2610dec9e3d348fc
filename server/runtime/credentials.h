// The certificates and tokens of a server, read once at its start.

#pragma once

#include <string>
#include <string_view>

#include "shardwright/server/runtime/options.h"

namespace shardwright::server {

// A text is empty if its file was not given.
struct Credentials {
  // Throws if a file is unreadable or empty, or needs another that is missing.
  explicit Credentials(const SecurityFiles& files);

  bool has_tls() const { return !certificate.empty(); }
  bool authenticates() const { return !client_ca.empty() || !token.empty(); }

  // Throws unless the value of an Authorization header has the token, if there is one.
  void authorize(std::string_view authorization) const;

  std::string certificate;  // PEM, like the next three.
  std::string key;
  std::string client_ca;
  std::string shard_ca;
  std::string token;
  std::string shard_token;
};

}  // namespace shardwright::server
