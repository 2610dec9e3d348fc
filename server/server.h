// `shardwright serve`, from its start to a signal.

#pragma once

#include <functional>

#include "shardwright/server/model/model_version.h"

namespace shardwright::server {

// Calls `announce` with the two addresses once the first version has loaded. It returns after
// SIGTERM or SIGINT, when every request has been answered. The process must have no other threads.
void serve(ServerOptions options, const OpenTables& open,
           const std::function<void(const Endpoint& http, const Endpoint& grpc)>& announce);

}  // namespace shardwright::server
