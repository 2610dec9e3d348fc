// Serves a model whose shards lie on shard servers. Every request names one state to all ranks.

#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "shardwright/server/fleet/replica_pool.h"
#include "shardwright/server/fleet/shard_endpoint.h"
#include "shardwright/server/model/backend.h"

namespace shardwright::server {

// Its arguments must outlive it.
class FrontEnd final : public Backend {
 public:
  FrontEnd(const ServerOptions& options, const Credentials& credentials, Repository& repository,
           BufferBudget& buffers);
  ~FrontEnd() override { router_.stop(); }

  std::shared_ptr<const ModelVersion> serving() const override;
  int64_t serving_updates() const override;
  void run(Clock::time_point deadline, const Body& body) override;
  void report(Scrape& scrape) const override;

 private:
  struct Target {
    std::weak_ptr<ModelVersion> version;
    HeldState state;
  };
  struct Outage {
    std::string reason = "the model is still loading";
    Clock::time_point
        wait_until;  // Until then a request waits for it to end. Later ones fail at once.
  };
  using Survey = std::map<int, RankStates>;

  // These run on the router's thread.
  void route();
  Survey survey(const std::vector<HeldVersion>& held) const;
  std::optional<Target> choose(const std::vector<HeldVersion>& held, const Survey& ranks);
  bool warm_up(ModelVersion& version, uint64_t state);
  // By this process, or by every live replica of some rank.
  bool is_rejected(int64_t number) const;
  // The rejected versions above the highest sound one, unless that is being served already.
  std::vector<int64_t> versions_to_pass_over(int64_t serving) const;
  void ask_for_common_state(const HeldVersion& newest, const Survey& ranks);
  // Also says whether some rank has no replica at all.
  std::pair<std::string, bool> explain_outage(const ModelVersion& newest,
                                              const Survey& ranks) const;

  const ServerOptions& options_;
  Repository& repository_;
  BufferBudget& buffers_;
  const ShardEndpoint own_;

  // The router's own.
  std::map<std::weak_ptr<ModelVersion>, bool, std::owner_less<>> is_sound_;  // Once warmed up.
  Clock::time_point was_at_best_;
  Clock::time_point was_serving_;

  mutable std::mutex mutex_;  // Guards the next two, which only the router changes.
  std::optional<Target> target_;
  Outage outage_;
  std::condition_variable routed_;

  Periodic router_;
  ReplicaPool pool_;
};

}  // namespace shardwright::server
