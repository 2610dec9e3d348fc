#include "shardwright/sharding/collective/change_coordinator.h"

#include <algorithm>
#include <utility>

#include "shardwright/comm/round.h"
#include "shardwright/comm/together.h"
#include "shardwright/core/error.h"
#include "shardwright/sharding/collective/share_rows.h"

namespace shardwright {
namespace {

// Between the steps of a reload. It doubles while there is nothing to exchange. A step costs
// requests two headers, so the longest interval leaves them nearly all of the time.
constexpr std::chrono::microseconds kShortestInterval(500);
constexpr std::chrono::milliseconds kLongestInterval(32);

std::exception_ptr lost_step() {
  return std::make_exception_ptr(
      Error(ErrorKind::kUnavailable, "another call failed on this rank meanwhile"));
}

}  // namespace

void ChangeCoordinator::apply(const ChangePending& pending, ChangeRequest* own) {
  const auto is_asked = [&](ChangeKind kind) {
    return std::ranges::count(pending.kinds, kind) > 0;
  };
  const auto if_own = [&](ChangeKind kind) {
    return own != nullptr && own->kind == kind ? own : nullptr;
  };
  if (is_asked(ChangeKind::kUpdate)) {
    if (!pending.is_pinned) update(if_own(ChangeKind::kUpdate));
    live_.pins().delay_new_pins(pending.is_pinned);
  }
  if (is_asked(ChangeKind::kStartReload)) {
    start_reload(if_own(ChangeKind::kStartReload));
  } else if (is_asked(ChangeKind::kContinueReload)) {
    const auto failure = error_of([&] { continue_reload(pending.is_pinned); });
    if (failure) cancel_reload(failure);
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
  cancel_reload(lost_step());
  reloaded_ = {};
  pinned_since_.reset();
  if (own != nullptr) own->outcome = reloaded_.get_future();
  try {
    Round round(*options_.group.communicator, "reload");
    reload_.emplace(round, own ? own->reload : nullptr, live_, options_);
  } catch (...) {
    reloaded_.set_exception(std::current_exception());
  }
  interval_ = kShortestInterval;
  next_due_ = Clock::now() + interval_;
}

void ChangeCoordinator::continue_reload(bool is_pinned) {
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
  live_.pins().delay_new_pins(is_pinned);
  if (is_pinned) {
    pinned_since_ = pinned_since_.value_or(paused);
    round.exchange_headers(HeaderPayload{}, error_of([&] {
                             Pins::check_timeout(*pinned_since_, options_.pin_timeout);
                           }));
    next_due_ = Clock::now() + kShortestInterval;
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

void ChangeCoordinator::cancel_reload(const std::exception_ptr& reason) {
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
