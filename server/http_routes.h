// The Open Inference Protocol's HTTP routes, and /metrics.

#pragma once

#include "shardwright/server/http_server.h"
#include "shardwright/server/services.h"

namespace shardwright::server {

// The services must outlive it.
class HttpRoutes final : public HttpHandler {
 public:
  explicit HttpRoutes(const Services& services) : services_(services) {}

  int64_t admit(const HttpHead& head) override;
  void handle(const HttpHead& head, std::string body, Reservation memory, Reply reply) override;
  HttpResponse refuse(const Status& status) override;

 private:
  const Services services_;
};

}  // namespace shardwright::server
