// One rank's part in serving: the rounds of requests.
//
// A round is a header, then ids, then outputs, and leaves out a step in which nothing would move.
// Every rank is in every round, whether it has a batch, has a bad one, or is only serving.

#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "shardwright/comm/round.h"
#include "shardwright/sharding/group/host_carrier.h"
#include "shardwright/sharding/group/load_rank.h"

namespace shardwright {

// Any thread may call. Calls take turns.
class Group {
 public:
  Group(const LoadedRank& loaded, const RuntimeOptions& options);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  // Stops, if other ranks are waiting for that.
  ~Group();

  RouteOptions route_options() const { return route_options_; }
  const CarrierSetup& carrier_setup() const { return setup_; }

  void look_up(const Request& request);
  // With a carrier that has been given its batch.
  void look_up(Carrier& carrier);

  // Takes the rank's turn without a batch. Under same_batch all ranks fail, for `reason` if given.
  void sit_out(const std::exception_ptr& reason);

  // Answers the others until every rank has called this.
  void leave();

 private:
  struct Status;

  void require_running() const;
  // Rounds until no rank has more of a batch. Returns whether every rank is leaving.
  bool take_turn(Carrier& carrier, bool has_batch, bool leaving,
                 const std::exception_ptr& complaint = {});
  bool take_empty_turn(bool leaving, const std::exception_ptr& complaint = {});
  // `asker` is null unless this rank has a piece in the round.
  std::vector<Status> confer(Round& round, Status own, const Carrier* asker,
                             const std::exception_ptr& complaint) const;
  void keep_in_touch();

  const std::shared_ptr<Communicator> communicator_;
  const CarrierSetup setup_;
  const RouteOptions route_options_;
  const uint64_t version_;

  std::mutex mutex_;  // Guards all that follows.
  bool stopped_ = false;
  std::optional<HostCarrier> on_host_;  // Unless the rank is a GPU.

  // A rank that serves waits in a round, and cannot tell idle from dead. So the others, while they
  // have no calls, take empty turns on a thread of their own.
  std::chrono::steady_clock::time_point last_turn_ = std::chrono::steady_clock::now();
  std::condition_variable stopping_;
  std::thread heartbeat_;
};

}  // namespace shardwright
