// The little networking that starting a group takes beyond what c10d does.

#pragma once

#include <string>

#include "shardwright/comm/transport.h"

namespace shardwright {

struct Listener {
  int socket = -1;  // The caller's to close. It is closed on exec.
  int port = 0;
};

// Listens on one numeric address. Port 0 takes any that is free.
Listener listen_on(const std::string& address, int port);

// Numeric addresses of the two ends of a connection.
struct Route {
  std::string local;
  std::string remote;
};

// Tries to connect until something listens there, and hangs up. Throws at the deadline.
Route wait_for_listener(const std::string& host, int port, Deadline deadline);

// Gloo's write to a rank that has died raises SIGPIPE, which by default ends the process. This
// makes it an error instead. A handler of the program's own stays, and so does the default after an
// exec.
void survive_lost_connections();

// Whether a numeric address is this host's own.
bool is_loopback(const std::string& address);

}  // namespace shardwright
