#include "shardwright/server/grpc_methods.h"

#include <google/protobuf/descriptor.pb.h>

#include "shardwright/server/protocol/inference.pb.h"
#include "shardwright/server/protocol/protobuf_codec.h"
#include "shardwright/server/protocol/reflection.pb.h"
#include "shardwright/server/runtime/late.h"

namespace shardwright::server {
namespace {

using grpc::reflection::v1::ServerReflectionRequest;
using grpc::reflection::v1::ServerReflectionResponse;
using inference::Empty;
using inference::ModelRequest;

class GrpcExchange final : public Exchange {
 public:
  GrpcExchange(GrpcCall& call, std::string_view message, BufferBudget& buffers)
      : Exchange(Protocol::kGrpc, Reservation(buffers)), call_(call), message_(message) {
    deadline = call.deadline();
  }

  InferRequest decode() override {
    memory.resize(protobuf_decoding_bytes(message_));
    return decode_protobuf_request(message_);
  }
  int64_t encode(const InferRequest& request, const InferResponse& response) override {
    memory.grow(protobuf_encoding_bytes(response));
    response_ = encode_protobuf_response(request, response);
    return std::ssize(response_);
  }
  void send() override { call_.reply(std::move(response_), std::move(memory)); }
  void refuse(const Status& status) override { call_.refuse(status); }
  bool is_abandoned() const override { return call_.is_cancelled(); }

 private:
  GrpcCall& call_;
  const std::string_view message_;
  std::string response_;
};

inference::ReadyResponse ready_response(const Status& status) {
  inference::ReadyResponse response;
  response.set_ready(status.code == Code::kOk);
  return response;
}

ServerReflectionResponse reflect(const ServerReflectionRequest& request) {
  const google::protobuf::FileDescriptor& file = *Empty::descriptor()->file();
  ServerReflectionResponse response;
  if (request.has_list_services()) {
    response.mutable_list_services_response()->add_service()->set_name(
        file.service(0)->full_name());
  } else if (request.file_by_filename() == file.name() ||
             file.pool()->FindFileContainingSymbol(request.file_containing_symbol()) == &file) {
    google::protobuf::FileDescriptorProto described;
    file.CopyTo(&described);
    file.CopyJsonNameTo(&described);
    response.mutable_file_descriptor_response()->add_file_descriptor_proto(
        described.SerializeAsString());
  } else {
    constexpr int kNotFound = 5;
    response.mutable_error_response()->set_error_code(kNotFound);
    response.mutable_error_response()->set_error_message("there is no such symbol or file");
  }
  return response;
}

int count_lookup_workers(const ServerOptions& options) {
  constexpr int kDefault = 8;
  if (!options.rank) return 0;
  return options.workers > 0 ? options.workers : kDefault;
}

}  // namespace

template <typename Request, typename Answer>
void GrpcMethods::add(const std::string& method, Answer answer) {
  methods_[method] = [this, answer](GrpcCall& call, std::string_view message) {
    Request request;
    parse_message(message, request);
    call.reply(answer(request).SerializeAsString(), Reservation(services_.buffers));
  };
}

struct GrpcMethods::WaitingLookup final : Job {
  WaitingLookup(GrpcCall& of, std::string_view request, const Services& services)
      : call(of), memory(services.buffers), metrics(services.metrics) {
    memory.resize(std::ssize(request));
    message = request;
    deadline = call.deadline();
    queued = Clock::now();
  }

  void refuse(const Status& status) override {
    metrics.count_request(Protocol::kShard, status.code);
    call.refuse(status);
  }

  GrpcCall& call;
  Reservation memory;
  Metrics& metrics;
  std::string message;
};

GrpcMethods::GrpcMethods(const Services& services)
    : services_(services),
      waiting_lookups_({count_lookup_workers(services.options), services.options.limits.queue},
                       [this](Scheduler::Jobs& jobs) {
                         auto& lookup = static_cast<WaitingLookup&>(*jobs.front());
                         try {
                           look_up(lookup.call, lookup.message, lookup.deadline);
                         } catch (const std::exception& error) {
                           lookup.refuse(status_of(error));
                         }
                       }) {
  const MetadataService& metadata = services.metadata;
  const std::string prefix = "/inference.GRPCInferenceService/";
  methods_[prefix + "ModelInfer"] = [this](GrpcCall& call, std::string_view message) {
    services_.inference.infer(std::make_unique<GrpcExchange>(call, message, services_.buffers));
  };
  add<Empty>(prefix + "ServerLive", [](const Empty& /*request*/) {
    inference::ServerLiveResponse response;
    response.set_live(true);
    return response;
  });
  add<Empty>(prefix + "ServerReady",
             [&](const Empty& /*request*/) { return ready_response(metadata.readiness()); });
  add<Empty>(prefix + "ServerMetadata",
             [&](const Empty& /*request*/) { return metadata.server_metadata(); });
  add<ModelRequest>(prefix + "ModelReady", [&](const ModelRequest& model) {
    return ready_response(metadata.readiness(&model));
  });
  add<ModelRequest>(prefix + "ModelMetadata",
                    [&](const ModelRequest& model) { return metadata.model_metadata(model); });
  add<ModelRequest>(prefix + "ModelConfig",
                    [&](const ModelRequest& model) { return metadata.model_config(model); });
  add<ModelRequest>(prefix + "ModelStatistics",
                    [&](const ModelRequest& model) { return metadata.model_statistics(model); });
  add<inference::RepositoryIndexRequest>(prefix + "RepositoryIndex", [&](const auto& request) {
    return metadata.repository_index(request.ready());
  });
  for (const char* version : {"v1", "v1alpha"}) {
    add<ServerReflectionRequest>(
        fmt::format("/grpc.reflection.{}.ServerReflection/ServerReflectionInfo", version), reflect);
  }
  if (!services.options.rank) return;
  methods_[kLookupMethod] = std::bind_front(&GrpcMethods::take_lookup, this);
  methods_[kCheckMethod] = [this](GrpcCall& call, std::string_view message) {
    call.reply(services_.shards.check(message, services_.metadata.is_draining()),
               Reservation(services_.buffers));
  };
}

bool GrpcMethods::admit(const std::string& method, std::string_view authorization) {
  try {
    if (!method.ends_with("/ServerLive") && !method.ends_with("/ServerReady"))
      services_.credentials.authorize(authorization);
  } catch (const RequestError& error) {
    services_.metrics.count_request(Protocol::kGrpc, error.code());
    throw;
  }
  if (!methods_.contains(method))
    reject(Code::kUnimplemented, "there is no method {}", in_quotes(method));
  return method.ends_with("/ServerReflectionInfo");
}

// A lookup in memory is short, so it runs on gRPC's thread. The buffers bound how many do. One that
// may wait for a disk would hold up health checks there.
void GrpcMethods::take_lookup(GrpcCall& call, std::string_view message) {
  try {
    if (!services_.shards.reads_files()) return look_up(call, message, call.deadline());
    waiting_lookups_.submit(std::make_unique<WaitingLookup>(call, message, services_));
  } catch (const std::exception& error) {
    services_.metrics.count_request(Protocol::kShard, status_of(error).code);
    throw;
  }
}

void GrpcMethods::look_up(GrpcCall& call, std::string_view message, Clock::time_point deadline) {
  const Clock::time_point start = Clock::now();
  if (start >= deadline || call.is_cancelled())
    reject(Code::kLate, "the front end no longer waits for the lookup");
  Reservation memory(services_.buffers);
  const DeadlineScope scope(deadline);
  std::string response = within_deadline([&] { return services_.shards.look_up(message, memory); });
  services_.metrics.observe(Stage::kLookup, Clock::now() - start);
  services_.metrics.count_request(Protocol::kShard, Code::kOk);
  call.reply(std::move(response), std::move(memory));
}

}  // namespace shardwright::server
