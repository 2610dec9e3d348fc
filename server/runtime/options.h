// The settings of `shardwright serve`. docs/server.md and docs/fleet.md explain them.

#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shardwright::server {

using Clock = std::chrono::steady_clock;

inline constexpr int kDefaultHttpPort = 8000;
inline constexpr int kDefaultGrpcPort = 8001;

// The most that the earlier states of one version's updates may take on a shard server.
inline constexpr int64_t kMaxHistoryBytes = int64_t{128} << 20;

struct Limits {
  int64_t request_bytes = int64_t{64} << 20;
  int64_t lookup_bytes = int64_t{128} << 20;  // Of the outputs of one lookup.
  int64_t buffer_bytes = int64_t{512} << 20;  // Of all requests and responses that are under way.
  int queue = 1024;
  int connections = 1024;                               // For each protocol.
  Clock::duration timeout = std::chrono::seconds(30);   // For an answer.
  Clock::duration transfer = std::chrono::seconds(30);  // To receive or to send one message.
  Clock::duration idle = std::chrono::minutes(5);
};

struct Batching {
  int64_t samples = 0;  // 0: none.
  Clock::duration delay = std::chrono::microseconds(500);
};

struct SecurityFiles {
  std::optional<std::filesystem::path> certificate;
  std::optional<std::filesystem::path> key;
  std::optional<std::filesystem::path> client_ca;
  std::optional<std::filesystem::path> token;
  std::optional<std::filesystem::path> shard_ca;
  std::optional<std::filesystem::path> shard_token;
  bool is_insecure = false;
};

struct Endpoint {
  std::string host;  // An IPv6 address has no brackets.
  int port = 0;

  std::string text() const {
    return (host.find(':') == std::string::npos ? host : "[" + host + "]") + ":" +
           std::to_string(port);
  }
  auto operator<=>(const Endpoint&) const = default;
};

struct ServerOptions {
  std::string program_version;
  std::filesystem::path path;
  std::string name;
  std::string host = "127.0.0.1";
  int http_port = kDefaultHttpPort;
  int grpc_port = kDefaultGrpcPort;

  Clock::duration poll = std::chrono::seconds(5);
  Clock::duration keep = std::chrono::seconds(60);  // For a version that has been replaced.
  Clock::duration drain = std::chrono::seconds(1);  // From SIGTERM until the ports close.

  std::optional<int> rank;                      // A shard server's.
  std::map<int, std::vector<Endpoint>> shards;  // A front end's, by rank.

  std::vector<std::filesystem::path> warmup_inputs;  // Batch files, for every version.

  int workers = 0;  // 0: chosen from the CPUs.
  Limits limits;
  Batching batching;
  SecurityFiles security;

  bool is_front_end() const { return !shards.empty(); }
  bool is_in_fleet() const { return is_front_end() || rank; }
};

}  // namespace shardwright::server
