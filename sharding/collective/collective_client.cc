#include "shardwright/sharding/collective/collective_client.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "shardwright/comm/together.h"
#include "shardwright/core/error.h"
#include "shardwright/sharding/collective/message_check.h"
#include "shardwright/sharding/cuda/gpu_carrier.h"

namespace shardwright {

// A round's header, from one rank to another.
struct Group::Status {
  Load load;
  int32_t has_batch = 0;
  int32_t has_more = 0;  // Pieces of it, after this one.
  int32_t is_leaving = 0;
  int32_t has_error = 0;  // It is heard only if there is no meeting.
  ChangeKind kind = ChangeKind::kNone;
  int32_t unused = 0;
  uint64_t version_digest = 0;
  uint64_t request_digest = 0;  // Under same_batch.
};

Group::Group(LiveWeights& live, const RuntimeOptions& options)
    : live_(live),
      options_(options),
      communicator_(*options.group.communicator),
      route_options_{communicator_.rank(), communicator_.world_size(),
                     live.topology().serving == Serving::kSameBatch, options.group.wire_dtype},
      changes_(live, options, [this] { adopt_version(); }) {
  const std::lock_guard lock(mutex_);
  adopt_version();
  has_heartbeat_ = live.topology().serving == Serving::kFrontEnd;
  if (has_heartbeat_) start_watching();
}

Group::~Group() {
  std::unique_lock lock(mutex_);
  if (has_heartbeat_) {
    lock.unlock();
    error_of([&] { leave(); });  // A broken group needs no stopping.
    lock.lock();
  }
  stopped_ = true;
  changed_.notify_all();
  lock.unlock();
  if (watcher_.joinable()) watcher_.join();
}

void Group::adopt_version() {
  const std::shared_ptr<const Version> version = live_.current();
  on_host_.reset();
  setup_ = {version->weights, route_options_.rank, route_options_.same_batch, version->quotas};
  digest_ = version->digest;
  if (version->weights->gpus() == nullptr) on_host_.emplace(setup_, options_.executor);
}

void Group::require_running() const {
  if (stopped_) refuse("the group has stopped, and takes no more batches or changes");
}

void Group::run(const std::function<void()>& request) {
  const std::lock_guard lock(mutex_);
  require_running();
  if (is_leaving_) refuse("this rank has stopped, and takes no more batches");
  const auto attempt = [&] {
    has_taken_turn_ = false;
    try {
      request();
    } catch (...) {
      if (!has_taken_turn_) {
        take_empty_turn(false, setup_.same_batch ? std::current_exception() : nullptr);
      }
      throw;
    }
  };
  while (!try_step(attempt)) {
  }
}

void Group::look_up(const Request& request) {
  on_host_->ask(request);
  take_turn(*on_host_, true, false);
}

void Group::look_up(Carrier& carrier) { take_turn(carrier, true, false); }

void Group::sit_out() {
  run([&] { take_empty_turn(false); });
}

void Group::leave() {
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    try_step([&] { stopped_ = take_empty_turn(true); });
    // An update or a reload of this rank's gets its turn here.
    is_leaving_ = true;
    lock.unlock();
    lock.lock();
  }
  changes_.call_off_reload(error_of([&] { require_running(); }));
  changed_.notify_all();
}

ChangeReport Group::update_rows(const RowUpdate& update, const std::exception_ptr& error) {
  return propose({.kind = ChangeKind::kUpdate, .update = &update, .error = error});
}

ChangeReport Group::reload(const ReloadRequest& order) {
  return propose({.kind = ChangeKind::kStartReload, .order = &order});
}

ChangeReport Group::propose(ChangeRequest request) {
  {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !changes_.is_reloading(); });
    require_running();
    call_meeting(request);
  }
  return request.outcome.get().report;
}

bool Group::try_step(const std::function<void()>& step) {
  std::optional<ChangePending> pending;
  try {
    step();
    return true;
  } catch (ChangePending& heard) {
    pending = std::move(heard);
  }
  attend(*pending, nullptr);
  return false;
}

void Group::call_meeting(ChangeRequest& own) {
  try {
    Round round(communicator_, "lookup");
    exchange_headers(round, {.kind = own.kind, .version_digest = digest_}, nullptr, nullptr);
  } catch (const ChangePending& pending) {
    attend(pending, &own);
  }
}

void Group::attend(const ChangePending& pending, ChangeRequest* own) {
  changes_.hold(pending.kind, own);
  last_turn_ = Clock::now();
  if (changes_.is_reloading()) {
    if (const auto failure = error_of([&] { start_watching(); })) {
      changes_.call_off_reload(failure);
    }
  }
  changed_.notify_all();
}

void Group::start_watching() {
  if (!watcher_.joinable()) watcher_ = std::thread(&Group::watch, this);
  changed_.notify_all();
}

void Group::watch() {
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    const bool is_reloading = changes_.is_reloading();
    const Clock::time_point due =
        is_reloading ? changes_.next_due() : last_turn_ + heartbeat_interval(communicator_);
    if (!is_reloading && !has_heartbeat_) {
      changed_.wait(lock);
    } else if (Clock::now() < due) {
      changed_.wait_until(lock, due);
    } else if (is_reloading) {
      ChangeRequest request{ChangeKind::kContinueReload};
      const std::exception_ptr failure = error_of([&] { call_meeting(request); });
      if (failure) changes_.call_off_reload(failure);
      changed_.notify_all();
    } else {
      // If the group broke, the next call says so.
      error_of([&] { try_step([&] { take_empty_turn(false); }); });
      last_turn_ = Clock::now();
    }
  }
}

bool Group::take_empty_turn(bool leaving, const std::exception_ptr& error) {
  if (on_host_) return take_turn(*on_host_, false, leaving, error);
  GpuCarrier on_gpu(setup_);
  return take_turn(on_gpu, false, leaving, error);
}

bool Group::take_turn(Carrier& carrier, bool has_batch, bool leaving,
                      const std::exception_ptr& error) {
  has_taken_turn_ = true;
  const bool same_batch = setup_.same_batch;
  bool is_first = true;
  std::exception_ptr failure;  // Of this rank's request alone.
  std::vector<Status> heard;
  std::vector<Load> loads;
  const auto any = [&](int32_t Status::* flag) { return std::ranges::any_of(heard, flag); };
  do {
    Status own{.is_leaving = leaving, .version_digest = digest_};
    if (has_batch) {
      failure = error_of([&] {
        if (is_first && same_batch) own.request_digest = carrier.request_digest();
        own.has_more = carrier.advance();
        own.has_batch = 1;
      });
    }
    const bool asking = own.has_batch != 0;

    Round round(communicator_, "lookup");
    heard = exchange_headers(round, own, asking ? &carrier : nullptr,
                             same_batch && failure ? failure : error);
    loads.resize(heard.size());
    std::ranges::transform(heard, loads.begin(), &Status::load);
    or_abandon(round, "ids", [&] {
      for (size_t rank = 0; rank < loads.size(); ++rank) check_load(loads[rank], rank);
    });
    carrier.carry(round, loads, asking);
    is_first = false;
    has_batch = own.has_more != 0;
  } while (any(&Status::has_more));

  last_turn_ = Clock::now();
  if (!leaving && !same_batch && !has_heartbeat_ && any(&Status::is_leaving)) {
    has_heartbeat_ = true;
    start_watching();
  }
  if (failure) std::rethrow_exception(failure);
  return std::ranges::all_of(heard, &Status::is_leaving);
}

std::vector<Group::Status> Group::exchange_headers(Round& round, Status own, const Carrier* asker,
                                                   const std::exception_ptr& error) const {
  const size_t ranks = setup_.quotas.size();
  own.has_error = error ? 1 : 0;
  std::vector<HeaderPayload> payloads(ranks);
  for (size_t rank = 0; rank < ranks; ++rank) {
    if (asker != nullptr && !setup_.same_batch) own.load = asker->load_for(static_cast<int>(rank));
    payloads[rank] = std::bit_cast<HeaderPayload>(own);
  }
  payloads = round.exchange_headers(payloads);
  std::vector<Status> heard(ranks);
  for (size_t rank = 0; rank < ranks; ++rank) {
    heard[rank] = std::bit_cast<Status>(payloads[rank]);
    if (heard[rank].version_digest == heard[0].version_digest) continue;
    refuse("ranks 0 and {} called models with different weights or plans", rank);
  }
  if (std::ranges::any_of(heard, [](const Status& s) { return s.kind != ChangeKind::kNone; })) {
    ChangePending pending{std::vector<ChangeKind>(ranks)};
    std::ranges::transform(heard, pending.kind.begin(), &Status::kind);
    throw std::move(pending);
  }
  if (std::ranges::any_of(heard, &Status::has_error))
    round.exchange_headers(HeaderPayload{}, error);
  for (size_t rank = 0; setup_.same_batch && rank < ranks; ++rank) {
    if (heard[rank].has_batch != heard[0].has_batch ||
        heard[rank].request_digest != heard[0].request_digest) {
      refuse("serving is same_batch, but ranks 0 and {} have different batches or outputs", rank);
    }
  }
  return heard;
}

}  // namespace shardwright
