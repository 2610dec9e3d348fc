// The replicas of every rank. It resolves their names again and again, and checks each address.

#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "shardwright/server/fleet/hedging.h"
#include "shardwright/server/fleet/replica.h"
#include "shardwright/server/runtime/credentials.h"
#include "shardwright/server/runtime/periodic.h"

namespace grpc {
class ClientContext;
}

namespace shardwright::server {

using Replicas = std::vector<std::shared_ptr<Replica>>;

// Any thread may call. Its arguments must outlive it.
class ReplicaPool {
 public:
  // `on_change` is called on any thread, when a replica has come, gone, or holds other states.
  ReplicaPool(const ServerOptions& options, const Credentials& credentials,
              std::function<void()> on_change);

  bool has_rank(int rank) const { return ranks_.contains(rank); }
  std::shared_ptr<const Replicas> replicas(int rank) const;
  Hedging& hedging(int rank) { return ranks_.at(rank).hedging; }

  // What the checks ask the replicas to keep or to load, and which versions to pass over.
  void set_wanted(std::optional<HeldState> wanted, std::vector<int64_t> passed_over = {});

  // For a call to a replica.
  void prepare(grpc::ClientContext& context, Clock::time_point deadline) const;
  void notify() const { on_change_(); }

  void report(Scrape& scrape) const;

 private:
  struct Rank {
    std::shared_ptr<const Replicas> replicas = std::make_shared<Replicas>();  // Guarded by mutex_.
    Hedging hedging;
  };
  struct Resolved {
    std::vector<Endpoint> addresses;
    std::string problem;
  };

  void resolve();
  std::shared_ptr<Replica> connect(int rank, const Endpoint& address,
                                   const std::string& host) const;
  void check(const std::stop_token& stop);

  const ServerOptions& options_;
  const Credentials& credentials_;
  const std::function<void()> on_change_;
  std::map<Endpoint, Resolved> resolved_;  // The resolver's own.

  mutable std::mutex mutex_;
  std::map<int, Rank> ranks_;
  std::optional<HeldState> wanted_;
  std::vector<int64_t> passed_over_;

  Periodic resolver_;
  std::jthread checker_;
};

}  // namespace shardwright::server
