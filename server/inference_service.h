// The path of an inference request, whichever protocol brought it: decode, queue, run, encode.

#pragma once

#include <memory>
#include <span>
#include <string>

#include "shardwright/server/model/backend.h"
#include "shardwright/server/runtime/buffer_budget.h"
#include "shardwright/server/runtime/scheduler.h"

namespace shardwright::server {

// A protocol's side of one request. The service ends with either send() or refuse(), on any thread.
class Exchange {
 public:
  Exchange(Protocol over, Reservation held) : protocol(over), memory(std::move(held)) {}
  virtual ~Exchange() = default;

  // Both grow `memory` by all that they need, before they take it.
  //
  // This one frees the request's bytes.
  virtual InferRequest decode() = 0;
  // Keeps the bytes for send(), and returns how many they are.
  virtual int64_t encode(const InferRequest& request, const InferResponse& response) = 0;
  // It holds `memory` until the bytes have gone.
  virtual void send() = 0;
  virtual void refuse(const Status& status) = 0;
  // Whether the client is known to have left.
  virtual bool is_abandoned() const { return false; }

  const Protocol protocol;
  Reservation memory;
  Clock::time_point deadline = Clock::time_point::max();
};

// Any thread may call. Its arguments must outlive it.
class InferenceService {
 public:
  InferenceService(const ServerOptions& options, Backend& backend, BufferBudget& buffers,
                   Metrics& metrics);

  // Decodes on the caller's thread, and returns without waiting for the model.
  void infer(std::unique_ptr<Exchange> exchange);

  size_t queued() const { return scheduler_.queued(); }

 private:
  struct Request;

  int64_t count_batched_samples(const InferRequest& request) const;
  void execute(Scheduler::Jobs& jobs);
  void run_all(std::span<Request* const> requests, const ModelVersion& version,
               const LookUp& look_up);
  void run_together(std::span<Request* const> requests, const ModelVersion& version,
                    const LookUp& look_up);
  void respond(Request& request);

  const ServerOptions& options_;
  Backend& backend_;
  BufferBudget& buffers_;
  Metrics& metrics_;
  Scheduler scheduler_;
};

// Both throw Code::kNotFound. An empty version is any.
void require_model(const ServerOptions& options, std::string_view name);
void require_version(const ModelVersion& serving, std::string_view version);

}  // namespace shardwright::server
