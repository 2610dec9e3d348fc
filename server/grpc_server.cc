#include "shardwright/server/grpc_server.h"

#include <grpcpp/generic/callback_generic_service.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <atomic>
#include <list>
#include <mutex>

#include "shardwright/server/runtime/periodic.h"

namespace shardwright::server {
namespace {

using namespace std::chrono_literals;

// The message travels in a header, whose size clients limit.
constexpr size_t kMaxStatusBytes = 2048;

grpc::Status to_grpc(const Status& status, bool is_for_front_end) {
  using enum grpc::StatusCode;
  constexpr std::array<grpc::StatusCode, enum_names(Code{}).size()> kCodes = {
      OK,          INVALID_ARGUMENT, INVALID_ARGUMENT, UNAUTHENTICATED, NOT_FOUND, UNIMPLEMENTED,
      UNAVAILABLE, UNAVAILABLE,      UNAVAILABLE,      UNAVAILABLE,     INTERNAL};
  grpc::StatusCode code = kCodes[static_cast<size_t>(status.code)];
  // A front end must be able to tell a lost replica from one that is busy, or lacks only some rows.
  if (is_for_front_end && (status.code == Code::kOverloaded || status.code == Code::kLate))
    code = RESOURCE_EXHAUSTED;
  if (is_for_front_end && status.code == Code::kUnreadable) code = DATA_LOSS;
  return {code, status.message.substr(0, kMaxStatusBytes)};
}

grpc::ByteBuffer to_buffer(std::string bytes) {
  auto* const owned = new std::string(std::move(bytes));
  const grpc::Slice slice(
      owned->data(), owned->size(), [](void* text) { delete static_cast<std::string*>(text); },
      owned);
  return {&slice, 1};
}

std::shared_ptr<grpc::ServerCredentials> make_security(const Credentials& credentials) {
  if (!credentials.has_tls()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions tls(
      credentials.client_ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                    : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  tls.pem_root_certs = credentials.client_ca;
  tls.pem_key_cert_pairs = {{credentials.key, credentials.certificate}};
  return grpc::SslServerCredentials(tls);
}

int milliseconds(Clock::duration time) {
  return static_cast<int>(std::min<int64_t>(time / 1ms, INT32_MAX));
}

}  // namespace

class GrpcServer::Service final : public grpc::CallbackGenericService {
 public:
  Service(const Limits& limits, GrpcHandler& handler) : limits_(limits), handler_(handler) {}

  void listen(const Endpoint& address, const Credentials& credentials) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address.text(), make_security(credentials), &port_);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);  // Or a second server would share it.
    builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, limits_.connections);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 2 * limits_.queue + 100);
    builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS,
                               milliseconds(limits_.transfer));
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, milliseconds(limits_.idle));
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5000);
    builder.SetMaxReceiveMessageSize(static_cast<int>(limits_.request_bytes));
    builder.SetResourceQuota(grpc::ResourceQuota().Resize(limits_.buffer_bytes));
    // gRPC checks a message's size only after it has inflated all of it.
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
    builder.RegisterCallbackGenericService(this);
    server_ = builder.BuildAndStart();
    if (!server_)
      fail(ErrorKind::kUnavailable, "cannot listen for gRPC on {}; is the port in use?",
           address.text());
    sweeper_.start(250ms, [this] { cancel_slow_calls(); });
  }

  int port() const { return port_; }

  void drain() {
    if (server_)
      server_->Shutdown(std::chrono::system_clock::now() + limits_.timeout + limits_.transfer);
  }

 private:
  class Call final : public grpc::ServerGenericBidiReactor, public GrpcCall {
   public:
    Call(Service& service, grpc::GenericCallbackServerContext& context)
        : service_(service), context_(context) {
      {
        const std::lock_guard lock(service_.mutex_);
        place_ = service_.calls_.insert(service_.calls_.end(), this);
      }
      try {
        const auto header = context.client_metadata().find("authorization");
        const bool has_header = header != context.client_metadata().end();
        is_stream_ = service_.handler_.admit(
            method(),
            has_header ? std::string_view(header->second.data(), header->second.size()) : "");
      } catch (const std::exception& error) {
        refuse(status_of(error));
        return;
      }
      read();
    }

    const std::string& method() const override { return context_.method(); }
    bool is_cancelled() const override { return context_.IsCancelled(); }
    Clock::time_point deadline() const override {
      const auto left = context_.deadline() - std::chrono::system_clock::now();
      return Clock::now() + std::min<Clock::duration>(left, service_.limits_.timeout);
    }

    void reply(std::string message, Reservation memory) override {
      memory_ = std::move(memory);
      buffer_ = to_buffer(std::move(message));
      slow_after_ = Clock::now() + service_.limits_.transfer;
      is_stream_ ? StartWrite(&buffer_) : StartWriteAndFinish(&buffer_, {}, grpc::Status::OK);
    }

    void refuse(const Status& status) override {
      Finish(to_grpc(status, method().starts_with("/shardwright.")));
    }

    void cancel_if_slow(Clock::time_point now) {
      if (now > slow_after_.load()) context_.TryCancel();
    }

   private:
    void read() {
      slow_after_ = Clock::now() + service_.limits_.transfer;
      StartRead(&buffer_);
    }

    void OnReadDone(bool ok) override {
      slow_after_ = Clock::time_point::max();
      if (!ok)
        return refuse(is_stream_ ? Status{} : Status{Code::kInvalid, "the call has no message"});
      grpc::Slice message;
      const bool is_read =
          buffer_.TrySingleSlice(&message).ok() || buffer_.DumpToSingleSlice(&message).ok();
      buffer_.Clear();
      if (!is_read) return refuse({Code::kInvalid, "the message cannot be read"});
      try {
        service_.handler_.handle(*this,
                                 {reinterpret_cast<const char*>(message.begin()), message.size()});
      } catch (const std::exception& error) {
        refuse(status_of(error));
      }
    }

    void OnWriteDone(bool ok) override {
      if (is_stream_) ok ? read() : refuse({});
    }

    void OnDone() override {
      {
        const std::lock_guard lock(service_.mutex_);
        service_.calls_.erase(place_);
      }
      delete this;
    }

    Service& service_;
    grpc::GenericCallbackServerContext& context_;
    std::list<Call*>::iterator place_;
    std::atomic<Clock::time_point> slow_after_ = Clock::time_point::max();
    bool is_stream_ = false;
    grpc::ByteBuffer buffer_;
    std::optional<Reservation> memory_;
  };

  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override {
    return new Call(*this, *context);
  }

  void cancel_slow_calls() {
    const std::lock_guard lock(mutex_);
    const Clock::time_point now = Clock::now();
    for (Call* call : calls_) call->cancel_if_slow(now);
  }

  const Limits& limits_;
  GrpcHandler& handler_;
  int port_ = 0;
  std::mutex mutex_;
  std::list<Call*> calls_;
  std::unique_ptr<grpc::Server> server_;
  Periodic sweeper_;
};

GrpcServer::GrpcServer(const Endpoint& address, const Limits& limits,
                       const Credentials& credentials, GrpcHandler& handler)
    : service_(std::make_unique<Service>(limits, handler)) {
  service_->listen(address, credentials);
}

GrpcServer::~GrpcServer() { drain(); }

int GrpcServer::port() const { return service_->port(); }

void GrpcServer::drain() { service_->drain(); }

}  // namespace shardwright::server
