// HTTP/1.1 on Boost.Asio. A connection costs no thread, and at the limit the one that has gone
// longest without a request makes room, so idle or slow clients cannot keep a probe out.

#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "shardwright/server/protocol/json_codec.h"
#include "shardwright/server/runtime/buffer_budget.h"
#include "shardwright/server/runtime/credentials.h"

namespace shardwright::server {

inline constexpr int kMaxHeaderBytes = 16 << 10;

struct HttpHead {
  std::string method;
  std::string target;
  std::string authorization;
  std::string content_encoding;
  std::optional<std::string> inference_header_length;
  bool has_client_certificate = false;  // And it has been verified.
};

struct HttpResponse {
  int status = 200;
  HttpBody body;
  std::string_view content_type = "application/json";
  std::optional<Reservation> memory;  // Held until the response has gone.
};

// It is called on the threads of the connections, so it must not wait for anything.
class HttpHandler {
 public:
  // Call it once, on any thread.
  using Reply = std::function<void(HttpResponse)>;

  virtual ~HttpHandler() = default;

  // Throws to refuse a request before its body is read. Returns the most that the body may have.
  virtual int64_t admit(const HttpHead& head) = 0;
  virtual void handle(const HttpHead& head, std::string body, Reservation memory, Reply reply) = 0;
  // For a request that handle() will not see.
  virtual HttpResponse refuse(const Status& status) = 0;
};

// Its arguments must outlive it. Drop it only when no reply is owed.
class HttpServer {
 public:
  struct Context {
    const Limits& limits;
    const Credentials& credentials;
    BufferBudget& buffers;
    HttpHandler& handler;
  };

  // `address` is numeric.
  HttpServer(const Endpoint& address, const Context& context);
  ~HttpServer();

  int port() const;

  // From now on a connection ends after its next response, so that its client looks elsewhere.
  void stop_keeping_alive();
  // Closes the port, and returns when every request that had begun has been answered.
  void drain();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwright::server
