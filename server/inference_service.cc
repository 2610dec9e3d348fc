#include "shardwright/server/inference_service.h"

#include <algorithm>

#include "shardwright/core/deadline.h"
#include "shardwright/core/process_limits.h"
#include "shardwright/server/runtime/late.h"
#include "shardwright/server/runtime/log.h"

namespace shardwright::server {
namespace {

int count_workers(const ServerOptions& options) {
  if (options.workers > 0) return options.workers;
  // A front end's workers mostly wait for shard servers.
  return options.is_front_end() ? std::max(32, 4 * usable_cpus()) : usable_cpus();
}

int64_t bytes_of(const InferRequest& request) {
  constexpr int64_t kTensorBytes = 512;  // Beside its name and elements.
  int64_t bytes = request.keys ? std::ssize(*request.keys) : 0;
  for (const DenseTensor& input : request.inputs)
    bytes += kTensorBytes + std::ssize(input.name) + input.size_bytes;
  for (const RequestedOutput& output : request.outputs)
    bytes += kTensorBytes + std::ssize(output.name);
  return bytes;
}

}  // namespace

struct InferenceService::Request final : Job {
  Request(std::unique_ptr<Exchange> over, Metrics& counts)
      : exchange(std::move(over)), metrics(counts) {}

  void refuse(const Status& status) override {
    if (status.code == Code::kInternal)
      log_warning("request_failed", {{"id", decoded.id}, {"reason", status.message}});
    metrics.count_request(exchange->protocol, status.code);
    exchange->refuse(status);
  }

  const std::unique_ptr<Exchange> exchange;
  Metrics& metrics;
  const Clock::time_point arrived = Clock::now();
  InferRequest decoded;

  Clock::time_point started;
  Clock::duration lookup_time = {};
  Clock::duration run_time = {};               // With the lookups.
  std::shared_ptr<Reservation> lookup_memory;  // Its batch's.
  InferResponse response;
  std::optional<Status> failure;
};

void require_model(const ServerOptions& options, std::string_view name) {
  if (name == options.name) return;
  reject(Code::kNotFound, "there is no model {}; this server has {}", in_quotes(name),
         in_quotes(options.name));
}

void require_version(const ModelVersion& serving, std::string_view version) {
  if (version.empty() || version == std::to_string(serving.number())) return;
  reject(Code::kNotFound, "version {} is not being served; version {} is", in_quotes(version),
         serving.number());
}

InferenceService::InferenceService(const ServerOptions& options, Backend& backend,
                                   BufferBudget& buffers, Metrics& metrics)
    : options_(options),
      backend_(backend),
      buffers_(buffers),
      metrics_(metrics),
      scheduler_(
          {options.rank ? 0 : count_workers(options), options.limits.queue, options.batching},
          [this](Scheduler::Jobs& jobs) { execute(jobs); }) {}

void InferenceService::infer(std::unique_ptr<Exchange> exchange) {
  auto request = std::make_unique<Request>(std::move(exchange), metrics_);
  try {
    if (options_.rank)
      refuse("this is the shard server of rank {}; send requests to a front end", *options_.rank);
    scheduler_.require_room();
    const InferRequest& decoded = request->decoded = request->exchange->decode();
    require_model(options_, decoded.model);
    request->exchange->memory.resize(bytes_of(decoded));
    const auto most =
        std::chrono::duration_cast<std::chrono::microseconds>(options_.limits.timeout);
    const auto timeout = decoded.timeout_us == 0
                             ? most
                             : std::min(most, std::chrono::microseconds(decoded.timeout_us));
    request->deadline = std::min(request->exchange->deadline, request->arrived + timeout);
    request->samples = count_batched_samples(decoded);
  } catch (const std::exception& error) {
    return request->refuse(status_of(error));
  }
  request->queued = Clock::now();
  scheduler_.submit(std::move(request));
}

int64_t InferenceService::count_batched_samples(const InferRequest& request) const {
  if (options_.batching.samples == 0) return 0;
  try {
    const std::shared_ptr<const ModelVersion> version = backend_.serving();
    return version->model()->count_batched_samples(version->model()->signature().bind(request));
  } catch (const Error&) {
    return 0;  // Running it alone will give the error.
  }
}

void InferenceService::execute(Scheduler::Jobs& jobs) {
  const Clock::time_point now = Clock::now();
  std::vector<Request*> requests;
  Clock::time_point deadline = now;
  for (const std::unique_ptr<Job>& job : jobs) {
    auto& request = static_cast<Request&>(*job);
    if (request.deadline <= now || request.exchange->is_abandoned()) {
      request.refuse({Code::kLate, "the request's deadline passed in the queue"});
      continue;
    }
    request.started = now;
    deadline = std::max(deadline, request.deadline);
    requests.push_back(&request);
  }
  if (requests.empty()) return;
  try {
    const DeadlineScope scope(deadline);
    backend_.run(deadline, [&](const ModelVersion& version, const LookUp& look_up) {
      run_all(requests, version, look_up);
    });
  } catch (const std::exception& error) {
    for (Request* request : requests) request->failure = status_of(error);
  }
  for (Request* request : requests) respond(*request);
}

void InferenceService::run_all(std::span<Request* const> requests, const ModelVersion& version,
                               const LookUp& look_up) {
  try {
    return run_together(requests, version, look_up);
  } catch (const Error&) {
    if (requests.size() == 1) throw;
  }
  // So that a bad request fails by itself, and with its own message.
  for (Request* const& request : requests) {
    try {
      run_together({&request, 1}, version, look_up);
    } catch (const Error& error) {
      request->failure = status_of(error);
    }
  }
}

void InferenceService::run_together(std::span<Request* const> requests, const ModelVersion& version,
                                    const LookUp& look_up) {
  const Clock::time_point start = Clock::now();
  const ServedModel& model = *version.model();
  std::vector<ModelInputs> inputs;
  for (const Request* request : requests) {
    require_version(version, request->decoded.version);
    inputs.push_back(model.signature().bind(request->decoded));
    // The version may be another than the one under which they were queued.
    if (requests.size() > 1 && model.count_batched_samples(inputs.back()) == 0)
      refuse("it must run alone");
  }
  const auto memory = std::make_shared<Reservation>(buffers_);
  Clock::duration lookup_time = {};
  const LookUp within_limit = [&](size_t lookup, const Batch& batch) {
    const Clock::time_point begin = Clock::now();
    const int64_t bytes = version.output_bytes(lookup, batch);
    if (bytes > options_.limits.lookup_bytes) {
      reject(Code::kTooLarge, "the request's lookups would give {}, but --max-lookup-size is {}",
             format_bytes(bytes), format_bytes(options_.limits.lookup_bytes));
    }
    memory->grow(bytes);
    Outputs outputs = within_deadline([&] { return look_up(lookup, batch); });
    lookup_time += Clock::now() - begin;
    return outputs;
  };
  std::vector<ServedModel::Results> results =
      requests.size() > 1
          ? model.forward_batched(inputs, within_limit)
          : std::vector<ServedModel::Results>{model.forward(inputs.front(), within_limit)};
  metrics_.count_execution(requests.size());
  for (size_t r = 0; r < requests.size(); ++r) {
    Request& request = *requests[r];
    request.response = {std::to_string(version.number()),
                        Signature::select(request.decoded, std::move(results[r]))};
    request.lookup_memory = memory;
    request.failure.reset();
    request.lookup_time = lookup_time;
    request.run_time = Clock::now() - start;
  }
}

void InferenceService::respond(Request& request) {
  if (request.failure) return request.refuse(*request.failure);
  const Clock::time_point start = Clock::now();
  try {
    if (start > request.deadline) reject(Code::kLate, "the request's deadline passed while it ran");
    request.exchange->memory.resize(request.exchange->encode(request.decoded, request.response));
  } catch (const std::exception& error) {
    return request.refuse(status_of(error));
  }
  const Clock::time_point end = Clock::now();
  metrics_.observe(Stage::kDecode, request.queued - request.arrived);
  metrics_.observe(Stage::kQueue, request.started - request.queued);
  metrics_.observe(Stage::kLookup, request.lookup_time);
  metrics_.observe(Stage::kDense, request.run_time - request.lookup_time);
  metrics_.observe(Stage::kEncode, end - start);
  metrics_.observe(Stage::kTotal, end - request.arrived);
  metrics_.count_request(request.exchange->protocol, Code::kOk);
  request.exchange->send();
}

}  // namespace shardwright::server
