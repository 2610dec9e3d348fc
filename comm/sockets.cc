#include "shardwright/comm/sockets.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <memory>
#include <system_error>
#include <thread>
#include <utility>

#include "shardwright/core/error.h"
#include "shardwright/core/text.h"

namespace shardwright {
namespace {

using std::chrono::milliseconds;

struct Socket {
  Socket(const addrinfo& address, int flags)
      : descriptor(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | flags, 0)) {}
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() {
    if (descriptor >= 0) close(descriptor);
  }

  int descriptor;
};

struct Addresses {
  Addresses(const std::string& host, int port, int flags) {
    const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    addrinfo* list = nullptr;
    status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list);
    first.reset(list);
  }

  int status;
  std::unique_ptr<addrinfo, void (*)(addrinfo*)> first{nullptr, freeaddrinfo};
};

struct Endpoint {
  std::string address;
  int port = 0;

  bool operator==(const Endpoint&) const = default;
};

// `ask` is getsockname or getpeername.
Endpoint endpoint(const Socket& socket, int (*ask)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (ask(socket.descriptor, address, &size) != 0 ||
      getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {};
  }
  return {host.data(), std::stoi(port.data())};
}

// Returns 0 or an errno.
int connect_by(const Socket& socket, const addrinfo& address, Deadline deadline) {
  if (socket.descriptor < 0) return errno;
  if (connect(socket.descriptor, address.ai_addr, address.ai_addrlen) == 0) return 0;
  if (errno != EINPROGRESS) return errno;
  // Briefly, so that an address that never answers does not hide the host's others.
  const auto wait = std::clamp(std::chrono::ceil<milliseconds>(deadline - Deadline::clock::now()),
                               milliseconds(1), milliseconds(2000));
  pollfd ready{socket.descriptor, POLLOUT, 0};
  if (poll(&ready, 1, static_cast<int>(wait.count())) != 1) return ETIMEDOUT;
  int error = 0;
  socklen_t size = sizeof error;
  return getsockopt(socket.descriptor, SOL_SOCKET, SO_ERROR, &error, &size) == 0 ? error : errno;
}

}  // namespace

Listener listen_on(const std::string& address, int port) {
  const Addresses found(address, port, AI_NUMERICHOST);
  if (!found.first) refuse("{} is not a numeric address", in_quotes(address));
  Socket socket(*found.first, 0);
  const int yes = 1;
  if (socket.descriptor < 0 ||
      setsockopt(socket.descriptor, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0 ||
      bind(socket.descriptor, found.first->ai_addr, found.first->ai_addrlen) != 0 ||
      listen(socket.descriptor, SOMAXCONN) != 0) {
    fail(ErrorKind::kUnavailable, "cannot listen on {} port {}: {}", address, port,
         std::generic_category().message(errno));
  }
  port = endpoint(socket, getsockname).port;
  return {std::exchange(socket.descriptor, -1), port};
}

Route wait_for_listener(const std::string& host, int port, Deadline deadline) {
  std::string reason;
  for (milliseconds pause(2);; pause = std::min(2 * pause, milliseconds(200))) {
    const Addresses found(host, port, 0);  // Anew each time: a name may appear late.
    if (!found.first) reason = gai_strerror(found.status);
    for (const addrinfo* address = found.first.get(); address; address = address->ai_next) {
      const Socket socket(*address, SOCK_NONBLOCK);
      if (const int error = connect_by(socket, *address, deadline); error != 0) {
        reason = std::generic_category().message(error);
        continue;
      }
      const Endpoint local = endpoint(socket, getsockname);
      const Endpoint remote = endpoint(socket, getpeername);
      // TCP lets a socket connect to itself when nothing listens on the port that it was given.
      if (local != remote && remote.port != 0) return {local.address, remote.address};
    }
    if (Deadline::clock::now() >= deadline) {
      fail(ErrorKind::kUnavailable, "nothing answers at {} port {} ({})", in_quotes(host), port,
           reason);
    }
    std::this_thread::sleep_for(pause);
  }
}

void survive_lost_connections() {
  struct sigaction action{};
  if (sigaction(SIGPIPE, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  action.sa_handler = [](int) {};
  action.sa_flags = SA_RESTART;
  sigaction(SIGPIPE, &action, nullptr);
}

bool is_loopback(const std::string& address) {
  in_addr v4{};
  if (inet_pton(AF_INET, address.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == 127;
  return address == "::1";
}

}  // namespace shardwright
