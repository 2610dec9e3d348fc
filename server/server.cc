#include "shardwright/server/server.h"

#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <future>

#include "shardwright/server/fleet/front_end.h"
#include "shardwright/server/grpc_methods.h"
#include "shardwright/server/http_routes.h"
#include "shardwright/server/runtime/addresses.h"
#include "shardwright/server/runtime/log.h"

namespace shardwright::server {
namespace {

using namespace std::chrono_literals;

// Threads that start later inherit the mask, so only wait() gets these signals.
class StopSignals {
 public:
  StopSignals() {
    std::signal(SIGPIPE, SIG_IGN);
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGINT);
    sigaddset(&signals_, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }

  // Returns the signal, or 0 if none came in that time.
  int wait(Clock::duration time) const {
    const timespec limit{time / 1s, time % 1s / 1ns};
    return std::max(sigtimedwait(&signals_, nullptr, &limit), 0);
  }

 private:
  sigset_t signals_{};
};

void prepare_process(Limits& limits) {
  // Requests run side by side, and a team of threads for each would only compete with the others.
  setenv("OMP_NUM_THREADS", "1", 0);
  setenv("GRPC_VERBOSITY", "NONE",
         0);  // Its lines have another form, and any client can cause some.

  // By default glibc returns a request's activations to the system, and the next one faults them in
  // again: a quarter of the time of a small DLRM at batch 512.
  mallopt(M_MMAP_THRESHOLD, 8 << 20);
  mallopt(M_TRIM_THRESHOLD, 32 << 20);
  mallopt(M_MXFAST, 0);  // Small blocks are freed on other threads, and merging them later is slow.

  constexpr rlim_t kOtherDescriptors = 256;
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  const rlim_t most = (std::max(files.rlim_cur, 2 * kOtherDescriptors) - kOtherDescriptors) / 2;
  if (most >= static_cast<rlim_t>(limits.connections)) return;
  limits.connections = static_cast<int>(most);
  log_warning("fewer_connections",
              {{"connections", most}, {"reason", "the process may not open more files"}});
}

void check_exposure(const ServerOptions& options, const Endpoint& address,
                    const Credentials& credentials) {
  if (is_loopback(address) || options.security.is_insecure) return;
  if (!credentials.authenticates()) {
    refuse(
        "--host {} lets other machines in; pass --token-file, or --tls-client-ca with --tls-cert "
        "and --tls-key, or else --insecure",
        printable(options.host));
  }
  if (!credentials.has_tls())
    log_warning("token_in_clear",
                {{"reason", "without --tls-cert, the token is not encrypted on its way"}});
}

}  // namespace

void serve(ServerOptions options, const OpenTables& open,
           const std::function<void(const Endpoint& http, const Endpoint& grpc)>& announce) {
  const std::string host = resolve_addresses({options.host}).front().host;
  const Credentials credentials(options.security);
  check_exposure(options, {host}, credentials);
  list_versions(options.path);  // A mistyped path is the only error then.
  prepare_process(options.limits);
  const StopSignals signals;

  BufferBudget buffers(options.limits.buffer_bytes);
  Metrics metrics;
  Repository repository(options, open);
  std::unique_ptr<Backend> backend;
  if (options.is_front_end()) {
    backend = std::make_unique<FrontEnd>(options, credentials, repository, buffers);
  } else {
    backend = std::make_unique<LocalBackend>(repository);
  }
  InferenceService inference(options, *backend, buffers, metrics);
  MetadataService metadata({options, repository, *backend, inference, metrics, buffers});
  const ShardEndpoint shards(options, repository);
  const Services services{options, credentials, buffers, metrics, inference, metadata, shards};
  HttpRoutes routes(services);
  GrpcMethods methods(services);
  HttpServer http({host, options.http_port}, {options.limits, credentials, buffers, routes});
  GrpcServer grpc({host, options.grpc_port}, options.limits, credentials, methods);
  const Endpoint http_address{host, http.port()};
  const Endpoint grpc_address{host, grpc.port()};
  log_info("listening", {{"http", http_address.text()}, {"grpc", grpc_address.text()}});

  // Probes are answered while it loads.
  int signal = 0;
  std::future<void> loading = std::async(std::launch::async, [&] { repository.start(); });
  while (signal == 0 && loading.wait_for(5ms) != std::future_status::ready)
    signal = signals.wait(0s);
  if (signal == 0) {
    loading.get();
    announce(http_address, grpc_address);
    while (signal == 0) signal = signals.wait(1h);
    log_info("draining", {{"signal", signal == SIGTERM ? "SIGTERM" : "SIGINT"}});
    metadata.start_draining();
    http.stop_keeping_alive();
    if (signal == SIGTERM) signals.wait(options.drain);
  }
  repository.interrupt();
  const std::jthread other([&] { grpc.drain(); });
  http.drain();
  if (loading.valid()) loading.wait();
  repository.stop();
  log_info("stopped");
}

}  // namespace shardwright::server
