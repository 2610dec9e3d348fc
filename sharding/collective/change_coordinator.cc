#include "shardwright/sharding/collective/change_coordinator.h"

#include <algorithm>
#include <utility>

#include "shardwright/comm/together.h"
#include "shardwright/core/error.h"
#include "shardwright/sharding/collective/round_exchange.h"
#include "shardwright/sharding/collective/share_rows.h"

namespace shardwright {
namespace {

// Between the meetings of a reload. It doubles while there is nothing to exchange. A meeting costs
// requests two headers, so the longest leaves them nearly all of the time.
constexpr std::chrono::microseconds kShortestInterval(500);
constexpr std::chrono::milliseconds kLongestInterval(32);

std::exception_ptr lost_step() {
  return std::make_exception_ptr(
      Error(ErrorKind::kUnavailable, "another call failed on this rank meanwhile"));
}

}  // namespace

void ChangeCoordinator::hold(std::span<const ChangeKind> kind, ChangeRequest* own) {
  const auto is_on_agenda = [&](ChangeKind item) { return std::ranges::count(kind, item) > 0; };
  const auto if_own = [&](ChangeKind item) {
    return own != nullptr && own->kind == item ? own : nullptr;
  };
  if (is_on_agenda(ChangeKind::kUpdate)) update(if_own(ChangeKind::kUpdate));
  if (is_on_agenda(ChangeKind::kStartReload)) {
    start_reload(if_own(ChangeKind::kStartReload));
  } else if (is_on_agenda(ChangeKind::kContinueReload)) {
    if (const auto failure = error_of([&] { continue_reload(); })) call_off_reload(failure);
  }
}

void ChangeCoordinator::update(ChangeRequest* own) {
  std::promise<Outcome> outcome;
  if (own != nullptr) own->outcome = outcome.get_future();
  try {
    outcome.set_value({share_rows(*options_.group.communicator, own ? own->update : nullptr,
                                  own ? own->error : nullptr, live_)});
  } catch (...) {
    outcome.set_exception(std::current_exception());
  }
}

void ChangeCoordinator::start_reload(ChangeRequest* own) {
  call_off_reload(lost_step());
  reloaded_ = {};
  if (own != nullptr) own->outcome = reloaded_.get_future();
  try {
    Round round(*options_.group.communicator, "reload");
    reload_.emplace(round, own ? own->order : nullptr, live_, options_);
  } catch (...) {
    reloaded_.set_exception(std::current_exception());
  }
  interval_ = kShortestInterval;
  next_due_ = Clock::now() + interval_;
}

void ChangeCoordinator::continue_reload() {
  const Clock::time_point paused = Clock::now();
  Communicator& communicator = *options_.group.communicator;
  Round round(communicator, "reload");
  if (!reload_) round.exchange_headers(HeaderPayload{}, lost_step());
  RankReload::Progress progress = reload_->advance(round);
  if (!progress.loaded) {
    interval_ = progress.has_moved ? kShortestInterval
                                   : std::min<Clock::duration>({2 * interval_, kLongestInterval,
                                                                heartbeat_interval(communicator)});
    next_due_ = Clock::now() + interval_;
    return;
  }
  Outcome outcome{.retired = live_.current()};
  or_abandon(round, "swap", [&] {
    outcome.report = live_.replace(std::move(progress.loaded), paused);
    on_swap_();
  });
  reload_.reset();
  std::exchange(reloaded_, {}).set_value(std::move(outcome));
}

void ChangeCoordinator::call_off_reload(const std::exception_ptr& reason) {
  if (!reload_) return;
  reload_.reset();
  reloaded_.set_exception(error_of([&] {
    try {
      std::rethrow_exception(reason);
    } catch (const Error& error) {
      fail(error.kind(), "the reload was given up: {}", error.what());
    }
  }));
}

}  // namespace shardwright
