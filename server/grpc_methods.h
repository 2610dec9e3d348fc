// The Open Inference Protocol's gRPC methods, a shard server's, and server reflection.

#pragma once

#include <functional>
#include <map>

#include "shardwright/server/grpc_server.h"
#include "shardwright/server/services.h"

namespace shardwright::server {

// The services must outlive it.
class GrpcMethods final : public GrpcHandler {
 public:
  explicit GrpcMethods(const Services& services);

  bool admit(const std::string& method, std::string_view authorization) override;
  void handle(GrpcCall& call, std::string_view message) override {
    methods_.at(call.method())(call, message);
  }

 private:
  // `answer` takes a Request and returns a message.
  template <typename Request, typename Answer>
  void add(const std::string& method, Answer answer);
  struct WaitingLookup;
  void take_lookup(GrpcCall& call, std::string_view message);
  void look_up(GrpcCall& call, std::string_view message, Clock::time_point deadline);

  const Services services_;
  std::map<std::string, std::function<void(GrpcCall&, std::string_view)>> methods_;
  Scheduler waiting_lookups_;
};

}  // namespace shardwright::server
