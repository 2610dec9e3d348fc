// The client of a rank in a group of processes. The ranks move in lock step.
//
// A round is a header from every rank to every rank, and then the steps of round_exchange.h. Every
// rank is in every round, and serves the others within it. A turn is one request of each rank, or
// none: it lasts as many rounds as the longest request has micro-batches.
//
// Ranks apply weight changes between turns. A header can ask for one. Every rank then takes part,
// from whichever call it is in, and afterwards restarts that call on the new weights.

#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "shardwright/core/fair_mutex.h"
#include "shardwright/sharding/collective/change_coordinator.h"
#include "shardwright/sharding/collective/round_exchange.h"

namespace shardwright {

// Any thread may call. Calls take their turns one after the other, and each may then finish beside
// the next. Its arguments must outlive it.
class CollectiveClient final : public ShardClient {
 public:
  using MakeService = std::function<std::unique_ptr<ShardService>(const Version&)>;

  CollectiveClient(LiveWeights& live, const RuntimeOptions& options, MakeService make_service);
  CollectiveClient(const CollectiveClient&) = delete;
  CollectiveClient& operator=(const CollectiveClient&) = delete;
  // Stops, if other ranks are waiting for that.
  ~CollectiveClient() override;

  // Takes one turn, within which `request` may use ShardClient's methods. A request that throws
  // still takes its turn. Under same_batch all ranks then fail with it.
  void run(const std::function<void()>& request);
  void sit_out();

  // Serves the others until every rank has called this.
  void leave();

  // Both wait for a reload that is under way. `error` is why the update is no good.
  ChangeReport update_rows(const std::vector<RowUpdate>& update, const std::exception_ptr& error);
  ChangeReport reload(const ReloadRequest& request);

  int64_t room_bytes(int rank) const override { return version_->quotas[rank]; }
  int64_t label_bytes() const override { return same_batch_ ? 0 : kShardLookupBytes; }
  bool carries_stored_rows() const override { return true; }
  Memory lend_to(int rank, int64_t bytes) const override;
  Deadline deadline() const override { return deadline_; }
  bool has_waiting_calls() override { return mutex_.has_waiters(); }
  Deadline release() override;

 private:
  struct Header;
  struct Call;
  using Clock = std::chrono::steady_clock;

  void start(const MicroBatch& batch) override;
  void finish() override;

  void adopt_version();
  Deadline deadline_from_now() const;
  void require_running() const;
  // Returns false if a change interrupted the turn. The change has then been applied.
  bool try_turn(const std::function<void()>& request, Call* call = nullptr);
  void finish_turn(const std::exception_ptr& error);
  void require_no_call() const;
  void start_round(Header own, std::span<const RankMessage> messages,
                   const std::exception_ptr& error);
  // Throws ChangePending if any rank asks for a change.
  std::vector<Header> exchange_headers(Round& round, Header own,
                                       std::span<const RankMessage> messages,
                                       const std::exception_ptr& error) const;
  ChangeReport make_change(ChangeRequest request);
  void ask_for_change(ChangeRequest& own);
  void apply_change(const ChangePending& pending, ChangeRequest* own);
  void start_watching();
  void watch();

  LiveWeights& live_;
  const RuntimeOptions& options_;
  Communicator& communicator_;
  const bool same_batch_;
  const MakeService make_service_;

  FairMutex mutex_;  // Guards all that follows.
  std::shared_ptr<const Version> version_;
  std::unique_ptr<ShardService> service_;
  std::optional<RoundExchange> exchange_;
  ChangeCoordinator changes_;
  Call* call_ = nullptr;          // Whose turn it is.
  std::unique_ptr<Round> round_;  // Between start() and finish().
  bool is_last_round_ = false;    // Of its turn.
  bool is_turn_over_ = false;
  bool is_leaving_ = false;  // This rank has called leave(), and serves until all have.
  bool are_all_leaving_ = false;
  bool stopped_ = false;

  // A thread of the client's own keeps a reload going. It also sends heartbeats: a rank that only
  // serves cannot tell an idle peer from a dead one, so idle peers take empty turns.
  bool has_heartbeat_ = false;
  Clock::time_point last_turn_ = Clock::now();
  Deadline deadline_;  // Of the round.
  std::condition_variable_any changed_;
  std::thread watcher_;
};

}  // namespace shardwright
