// What a front end knows of one shard server.

#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "shardwright/server/fleet/routing.h"
#include "shardwright/server/runtime/metrics.h"

namespace grpc {
class Channel;
}

namespace shardwright::server {

// Any thread may call.
class Replica {
 public:
  Replica(int rank, std::string address, std::shared_ptr<grpc::Channel> channel)
      : rank_(rank), address_(std::move(address)), channel_(std::move(channel)) {}

  int rank() const { return rank_; }
  const std::string& address() const { return address_; }
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

  // It has answered a check. Returns whether that told anything new.
  bool set_up(ReplicaStates states, std::vector<int64_t> rejected, bool is_draining);
  // Until it answers the next. Returns whether it was up.
  bool set_down(const std::string& reason);
  void set_lacking(uint64_t state);

  bool is_up() const { return is_up_; }
  ReplicaStates states() const;
  bool has_rejected(int64_t number) const;
  std::string why_down() const;

  // Its share of the calls for a state, to be weighed against other replicas'. It is 0 if it cannot
  // answer, and next to that while it drains.
  double weight(uint64_t state) const;

  void begin_call() { ++calls_in_flight_; }
  enum class Outcome { kAnswered, kOvertaken, kFailed };
  void end_call(Outcome outcome, Clock::duration elapsed);

  void report(Scrape& scrape) const;

 private:
  const int rank_;
  const std::string address_;
  const std::shared_ptr<grpc::Channel> channel_;
  std::atomic<bool> is_up_ = false;
  std::atomic<int> calls_in_flight_ = 0;

  mutable std::mutex mutex_;  // Guards the rest.
  ReplicaStates states_;
  std::vector<int64_t> rejected_;
  bool is_draining_ = false;
  std::string why_down_;
  double latency_us_ = 0;              // A moving average.
  std::array<int64_t, 3> calls_ = {};  // By outcome.
};

constexpr auto enum_names(Replica::Outcome) {
  return std::array{"answered", "overtaken", "failed"};
}

}  // namespace shardwright::server
