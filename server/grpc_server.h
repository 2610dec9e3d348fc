// gRPC calls as bytes. Unlike generated services, it can refuse a call before its message is read,
// and end one whose client is too slow.

#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "shardwright/server/runtime/buffer_budget.h"
#include "shardwright/server/runtime/credentials.h"

namespace shardwright::server {

// One message of a call. It lasts until reply() or refuse(), of which any thread may call one.
class GrpcCall {
 public:
  virtual const std::string& method() const = 0;
  virtual Clock::time_point deadline() const = 0;
  virtual bool is_cancelled() const = 0;

  // Holds `memory` until the message has gone.
  virtual void reply(std::string message, Reservation memory) = 0;
  virtual void refuse(const Status& status) = 0;

 protected:
  ~GrpcCall() = default;
};

class GrpcHandler {
 public:
  virtual ~GrpcHandler() = default;

  // Throws to refuse a call. Returns whether it is a stream, with a reply to each message.
  virtual bool admit(const std::string& method, std::string_view authorization) = 0;
  // `message` lasts until it returns. If it throws, the call is refused.
  virtual void handle(GrpcCall& call, std::string_view message) = 0;
};

// Its arguments must outlive it.
class GrpcServer {
 public:
  // `address` is numeric.
  GrpcServer(const Endpoint& address, const Limits& limits, const Credentials& credentials,
             GrpcHandler& handler);
  ~GrpcServer();

  int port() const;
  // Closes the port, and returns when every call that had begun has ended.
  void drain();

 private:
  class Service;
  std::unique_ptr<Service> service_;
};

}  // namespace shardwright::server
