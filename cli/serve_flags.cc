#include "shardwright/cli/serve_flags.h"

#include <sstream>

#include "shardwright/core/limits.h"
#include "shardwright/core/text.h"
#include "shardwright/formats/sizes.h"

namespace shardwright::cli {
namespace {

constexpr int kMaxPort = 65'535;

server::Endpoint parse_endpoint(const std::string& text) {
  const size_t colon = text.rfind(':');
  std::string host = text.substr(0, colon);
  const bool has_brackets = host.starts_with('[') && host.ends_with(']');
  if (has_brackets) host = host.substr(1, host.size() - 2);
  if (colon == std::string::npos || host.empty() ||
      host.find_first_of(has_brackets ? "/ " : "/ :") != std::string::npos) {
    refuse("{} is not HOST:PORT", in_quotes(text));
  }
  return {host, static_cast<int>(parse_whole_number(text.substr(colon + 1), 1, kMaxPort))};
}

void add_shard(const std::string& text, server::ServerOptions& options) {
  const size_t equals = text.find('=');
  if (equals == std::string::npos)
    refuse("{} is not RANK=HOST:PORT[,HOST:PORT...]", in_quotes(text));
  const auto rank =
      static_cast<int>(parse_whole_number(text.substr(0, equals), 0, kMaxWorldSize - 1));
  std::istringstream list(text.substr(equals + 1) + ",");
  for (std::string address; std::getline(list >> std::ws, address, ',');)
    options.shards[rank].push_back(parse_endpoint(address));
}

void add_seconds(FlagSet& flags, const Flag& flag, server::Clock::duration& target, double least) {
  flags.add(flag, [&target, least](const std::string& text) {
    constexpr double kMost = 1e6;
    const double seconds = parse_number(text);
    if (seconds < least || seconds > kMost)
      refuse("{} is not from {} to {}", in_quotes(text), least, kMost);
    target = std::chrono::round<server::Clock::duration>(std::chrono::duration<double>(seconds));
  });
}

void add_size(FlagSet& flags, const Flag& flag, int64_t& target, int64_t most) {
  flags.add(flag, [&target, most](const std::string& text) {
    constexpr int64_t kLeast = 1024;
    target = parse_size(text);
    if (target < kLeast || target > most)
      refuse("{} is not from 1KiB to {}", in_quotes(text), format_bytes(most));
  });
}

}  // namespace

void declare_server(FlagSet& flags, server::ServerOptions& options) {
  flags.add_text({"--name", "NAME", "The model's name in requests. Default: PATH's last part"},
                 options.name);
  flags.add_text({"--host", "HOST", "Where to listen. Default: 127.0.0.1"}, options.host);
  flags.add_whole({"--http-port", "PORT", "Default: 8000. 0 picks a free one"}, options.http_port,
                  0, kMaxPort);
  flags.add_whole({"--grpc-port", "PORT", "Default: 8001. 0 picks a free one"}, options.grpc_port,
                  0, kMaxPort);
  add_seconds(flags, {"--poll-seconds", "X", "How often PATH is looked at. Default: 5"},
              options.poll, 0.01);
  add_seconds(flags, {"--drain-seconds", "X", "How long it serves on after SIGTERM. Default: 1"},
              options.drain, 0);
  flags.add({.names = "--warmup-input",
             .value_name = "FILE",
             .help = "A batch with which each version warms its row caches; repeatable",
             .repeatable = true},
            [&options](const std::string& path) { options.warmup_inputs.emplace_back(path); });

  flags.section("ACROSS MACHINES");
  flags.add_whole({"--rank", "R", "Be a shard server, with what the plan puts on rank R"},
                  options.rank, 0, kMaxWorldSize - 1);
  flags.add({.names = "--shard",
             .value_name = "R=HOST:PORT,...",
             .help = "Be a front end: the gRPC addresses of rank R's replicas",
             .repeatable = true},
            [&options](const std::string& text) { add_shard(text, options); });
  add_seconds(flags, {"--keep-seconds", "X", "How long a replaced version is kept. Default: 60"},
              options.keep, 0);

  flags.section("LOAD");
  server::Limits& limits = options.limits;
  flags.add_whole({"--max-batch-size", "N", "Join requests into batches of up to N samples"},
                  options.batching.samples, int64_t{0}, kMaxBatchSize);
  flags.add({"--max-batch-delay-us", "N", "How long a request waits for others. Default: 500"},
            [&options](const std::string& text) {
              options.batching.delay =
                  std::chrono::microseconds(parse_whole_number(text, 0, 60'000'000));
            });
  flags.add_whole({"--workers", "N",
                   "Requests that run at once. Default: one per CPU, and more in a front end"},
                  options.workers, 1, 4096);
  flags.add_whole({"--max-queue-size", "N", "Requests that may wait. Default: 1024"}, limits.queue,
                  1, 1'000'000);
  flags.add_whole({"--max-connections", "N", "For each protocol. Default: 1024"},
                  limits.connections, 1, 1'000'000);
  add_size(flags, {"--max-request-size", "SIZE", "Default: 64MiB"}, limits.request_bytes,
           int64_t{1} << 30);
  add_size(flags, {"--max-lookup-size", "SIZE", "Of the outputs of one lookup. Default: 128MiB"},
           limits.lookup_bytes, int64_t{1} << 40);
  add_size(flags,
           {"--buffer-memory", "SIZE", "For all requests and responses under way. Default: 512MiB"},
           limits.buffer_bytes, int64_t{1} << 40);
  add_seconds(flags, {"--timeout-seconds", "X", "The longest deadline. Default: 30"},
              limits.timeout, 0.001);
  add_seconds(
      flags,
      {"--transfer-seconds", "X", "To receive a request, or to send a response. Default: 30"},
      limits.transfer, 0.1);

  flags.section("SECURITY");
  server::SecurityFiles& security = options.security;
  flags.add_text({"--token-file", "FILE", "Clients must send this bearer token"}, security.token);
  flags.add_text({"--tls-cert", "FILE", "Serve over TLS with this PEM certificate chain"},
                 security.certificate);
  flags.add_text({"--tls-key", "FILE", "Its private key"}, security.key);
  flags.add_text({"--tls-client-ca", "FILE", "Clients must have a certificate from this authority"},
                 security.client_ca);
  flags.add_text({"--shard-ca", "FILE", "Reach shard servers over TLS, and trust this authority"},
                 security.shard_ca);
  flags.add_text({"--shard-token-file", "FILE", "The shard servers' token. Default: --token-file"},
                 security.shard_token);
  flags.add_switch("--insecure", security.is_insecure,
                   "Let other machines in without a token or a certificate");
  flags.section("OPTIONS");
}

std::string default_model_name(const std::filesystem::path& path) {
  const std::filesystem::path whole = std::filesystem::absolute(path).lexically_normal();
  return (whole.has_filename() ? whole : whole.parent_path()).stem();
}

}  // namespace shardwright::cli
