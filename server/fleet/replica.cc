#include "shardwright/server/fleet/replica.h"

#include <algorithm>
#include <utility>

#include "shardwright/server/runtime/log.h"

namespace shardwright::server {
namespace {

// Differences well below this do not move calls.
constexpr double kLeastLatencyUs = 200;
constexpr double kMostLatencyUs = 1e6;
// At each check, so that a replica that is avoided is tried again within a few seconds.
constexpr double kForgiveness = 0.7;

}  // namespace

bool Replica::set_up(ReplicaStates states, std::vector<int64_t> rejected, bool is_draining) {
  const std::lock_guard lock(mutex_);
  const bool was_up = is_up_.exchange(true);
  if (!was_up) log_info("replica_up", {{"rank", rank_}, {"address", address_}});
  latency_us_ = was_up ? latency_us_ * kForgiveness : 0;
  why_down_.clear();
  is_draining_ = is_draining;
  rejected_ = std::move(rejected);
  states_.swap(states);
  return !was_up || states != states_;
}

bool Replica::set_down(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (why_down_.empty())
    log_warning("replica_down", {{"rank", rank_}, {"address", address_}, {"reason", reason}});
  why_down_ = reason.empty() ? "it does not answer" : reason;
  states_.clear();
  return is_up_.exchange(false);
}

void Replica::set_lacking(uint64_t state) {
  const std::lock_guard lock(mutex_);
  std::erase_if(states_, [&](const HeldState& held) { return held.state == state; });
}

ReplicaStates Replica::states() const {
  const std::lock_guard lock(mutex_);
  return states_;
}

bool Replica::has_rejected(int64_t number) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::count(rejected_, number) > 0;
}

std::string Replica::why_down() const {
  const std::lock_guard lock(mutex_);
  return why_down_.empty() ? "it has not answered yet" : why_down_;
}

double Replica::weight(uint64_t state) const {
  const std::lock_guard lock(mutex_);
  if (std::ranges::find(states_, state, &HeldState::state) == states_.end()) return 0;
  return (is_draining_ ? 1e-12 : 1) / ((kLeastLatencyUs + latency_us_) * (calls_in_flight_ + 1));
}

void Replica::end_call(Outcome outcome, Clock::duration elapsed) {
  --calls_in_flight_;
  const double us = std::chrono::duration<double, std::micro>(elapsed).count();
  const std::lock_guard lock(mutex_);
  ++calls_[static_cast<size_t>(outcome)];
  if (outcome == Outcome::kAnswered) {
    latency_us_ += (us - latency_us_) / 4;
  } else if (outcome == Outcome::kFailed ||
             us > latency_us_) {  // It would have taken longer still.
    latency_us_ = std::min(2 * std::max({us, latency_us_, kLeastLatencyUs}), kMostLatencyUs);
  }
}

void Replica::report(Scrape& scrape) const {
  prometheus::Labels labels = {{"rank", std::to_string(rank_)}, {"address", address_}};
  const std::lock_guard lock(mutex_);
  scrape.add({"replica_up", "Whether a replica answers, and holds a version."}, !states_.empty(),
             labels);
  for (size_t outcome = 0; outcome < calls_.size(); ++outcome) {
    labels["outcome"] = enum_names(Outcome{})[outcome];
    scrape.add({"replica_calls_total", "Lookups that were sent to a replica."}, calls_[outcome],
               labels);
  }
}

}  // namespace shardwright::server
