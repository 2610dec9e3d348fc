// One rank's part in serving: the rounds of requests.
//
// A round is a header, then ids, then outputs, and leaves out a step in which nothing would move.
// Every rank is in every round, whether it has a batch, has a bad one, or is only serving. Under
// same_batch the steps are a header, an all-gather, and an all-reduce of partial sums.

#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "shardwright/comm/round.h"
#include "shardwright/sharding/group/answerer.h"
#include "shardwright/sharding/group/load_rank.h"
#include "shardwright/sharding/group/piece.h"
#include "shardwright/sharding/group/rank_buffers.h"

namespace shardwright {

// A batch that has passed every check.
struct Request {
  const Routes& routes;
  const BoundBatch& batch;
  std::span<const MutableTensorView> matrices;
  std::function<void()> look_up_at_hand;  // Called once, while the other ranks are at work.
};

// Any thread may call. Calls take turns.
class Group {
 public:
  Group(const LoadedRank& loaded, const RuntimeOptions& options);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  // Stops, if other ranks are waiting for that.
  ~Group();

  RouteOptions route_options() const { return route_options_; }

  void look_up(const Request& request);

  // Takes the rank's turn without a batch. Under same_batch all ranks fail, for `reason` if given.
  void sit_out(const std::exception_ptr& reason);

  // Answers the others until every rank has called this.
  void leave();

 private:
  struct Status;

  void require_running() const;
  // Rounds until no rank has more of a batch. Returns whether every rank is leaving.
  bool take_turn(const Request* request, bool leaving, const std::exception_ptr& complaint = {});
  std::vector<Status> confer(Round& round, Status own, const std::exception_ptr& complaint);
  void exchange_answers(Round& round, std::span<const Status> heard, const Request* at_hand);
  void share_answers(Round& round, const Request* at_hand);
  void keep_in_touch();

  const std::shared_ptr<Communicator> communicator_;
  const std::shared_ptr<const ResidentWeights> weights_;
  const std::shared_ptr<Executor> executor_;
  const RouteOptions route_options_;
  const uint64_t version_;
  const std::vector<int64_t> quotas_;

  std::mutex mutex_;  // Guards all that follows.
  bool stopped_ = false;
  bool asking_ = false;  // Whether piece_ is part of the current round.
  Piece piece_;
  Answerer answerer_;
  RankBuffers questions_out_;
  RankBuffers questions_in_;
  RankBuffers answers_out_;
  RankBuffers answers_in_;
  std::vector<Bytes> send_;
  std::vector<MutableBytes> receive_;

  // A rank that serves waits in a round, and cannot tell idle from dead. So the others, while they
  // have no calls, take empty turns on a thread of their own.
  std::chrono::steady_clock::time_point last_turn_ = std::chrono::steady_clock::now();
  std::condition_variable stopping_;
  std::thread heartbeat_;
};

}  // namespace shardwright
