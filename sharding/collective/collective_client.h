// One rank's part in serving: the rounds of requests, and the meetings at which weights change.
//
// A round is a header, then ids, then outputs, and leaves out a step in which nothing would move.
// Every rank is in every round, whether it has a batch, has a bad one, or is only serving.
//
// Any rank's header may call a meeting instead. All then attend, from whichever call they are in,
// and afterwards start that call over. So a meeting is not a turn, and no request spans one.

#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "shardwright/comm/round.h"
#include "shardwright/sharding/collective/change_coordinator.h"
#include "shardwright/sharding/collective/fair_mutex.h"
#include "shardwright/sharding/collective/host_carrier.h"

namespace shardwright {

// Any thread may call. Calls take turns. Its arguments must outlive it.
class Group {
 public:
  // What look_up() throws to run(), if there is a meeting first.
  struct ChangePending {
    std::vector<ChangeKind> kind;  // By rank.
  };

  Group(LiveWeights& live, const RuntimeOptions& options);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  // Stops, if other ranks are waiting for that.
  ~Group();

  RouteOptions route_options() const { return route_options_; }

  // Runs a request, which calls look_up() once, with the group to itself. One that throws before
  // that still takes its turn; under same_batch all ranks then fail with it.
  void run(const std::function<void()>& request);

  // These three are only for such a request.
  const CarrierSetup& carrier_setup() const { return setup_; }
  void look_up(const Request& request);
  // With a carrier that has been given its batch.
  void look_up(Carrier& carrier);

  // Takes the rank's turn without a batch.
  void sit_out();

  // Answers the others until every rank has called this.
  void leave();

  // Both wait for a reload that is under way. `error` is why the update is no good.
  ChangeReport update_rows(const RowUpdate& update, const std::exception_ptr& error);
  ChangeReport reload(const ReloadRequest& order);

 private:
  struct Status;
  using Clock = std::chrono::steady_clock;

  void adopt_version();
  void require_running() const;
  // Returns false if `step` was summoned to a meeting, which has then been held.
  bool try_step(const std::function<void()>& step);
  // Rounds until no rank has more of a batch. Returns whether every rank is leaving.
  bool take_turn(Carrier& carrier, bool has_batch, bool leaving,
                 const std::exception_ptr& error = {});
  bool take_empty_turn(bool leaving, const std::exception_ptr& error = {});
  // `asker` is null unless this rank has a piece in the round.
  std::vector<Status> exchange_headers(Round& round, Status own, const Carrier* asker,
                                       const std::exception_ptr& error) const;
  ChangeReport propose(ChangeRequest request);
  void call_meeting(ChangeRequest& own);
  void attend(const ChangePending& pending, ChangeRequest* own);
  void start_watching();
  void watch();

  LiveWeights& live_;
  const RuntimeOptions& options_;
  Communicator& communicator_;
  const RouteOptions route_options_;

  FairMutex mutex_;  // Guards all that follows.
  CarrierSetup setup_;
  uint64_t digest_ = 0;                 // The version's.
  std::optional<HostCarrier> on_host_;  // Unless the rank is a GPU.
  ChangeCoordinator changes_;
  bool has_taken_turn_ = false;  // The request that is running.
  bool is_leaving_ = false;      // It has called leave(), and answers until all have.
  bool stopped_ = false;

  // A thread of the group's own keeps a reload going. And a rank that serves waits in a round, and
  // cannot tell idle from dead, so the others take empty turns there while they have no calls.
  bool has_heartbeat_ = false;
  Clock::time_point last_turn_ = Clock::now();
  std::condition_variable_any changed_;
  std::thread watcher_;
};

}  // namespace shardwright
