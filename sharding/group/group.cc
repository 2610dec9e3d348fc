#include "shardwright/sharding/group/group.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "shardwright/comm/together.h"
#include "shardwright/core/error.h"
#include "shardwright/sharding/device/gpu_carrier.h"
#include "shardwright/sharding/group/message_check.h"

namespace shardwright {

// A round's header, from one rank to another.
struct Group::Status {
  Load load;
  int32_t has_batch = 0;
  int32_t has_more = 0;  // Pieces of it, after this one.
  int32_t is_leaving = 0;
  int32_t has_complaint = 0;  // It is heard only if there is no meeting.
  Business business = Business::kNone;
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
      meetings_(live, options, [this] { adopt_version(); }) {
  const std::lock_guard lock(mutex_);
  adopt_version();
  has_heartbeat_ = live.topology().serving == Serving::kFrontEnd;
  if (has_heartbeat_) start_watching();
}

Group::~Group() {
  std::unique_lock lock(mutex_);
  if (has_heartbeat_) {
    lock.unlock();
    complaint_of([&] { leave(); });  // A broken group needs no stopping.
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
  meetings_.call_off_reload(complaint_of([&] { require_running(); }));
  changed_.notify_all();
}

ChangeReport Group::update_rows(const RowUpdate& update, const std::exception_ptr& complaint) {
  return propose({.business = Business::kUpdate, .update = &update, .complaint = complaint});
}

ChangeReport Group::reload(const ReloadOrder& order) {
  return propose({.business = Business::kStartReload, .order = &order});
}

ChangeReport Group::propose(Motion motion) {
  {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !meetings_.is_reloading(); });
    require_running();
    call_meeting(motion);
  }
  return motion.outcome.get().report;
}

bool Group::try_step(const std::function<void()>& step) {
  std::optional<Summons> summons;
  try {
    step();
    return true;
  } catch (Summons& heard) {
    summons = std::move(heard);
  }
  attend(*summons, nullptr);
  return false;
}

void Group::call_meeting(Motion& own) {
  try {
    Round round(communicator_, "lookup");
    confer(round, {.business = own.business, .version_digest = digest_}, nullptr, nullptr);
  } catch (const Summons& summons) {
    attend(summons, &own);
  }
}

void Group::attend(const Summons& summons, Motion* own) {
  meetings_.hold(summons.business, own);
  last_turn_ = Clock::now();
  if (meetings_.is_reloading()) {
    if (const auto failure = complaint_of([&] { start_watching(); })) {
      meetings_.call_off_reload(failure);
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
    const bool is_reloading = meetings_.is_reloading();
    const Clock::time_point due =
        is_reloading ? meetings_.next_due() : last_turn_ + heartbeat_interval(communicator_);
    if (!is_reloading && !has_heartbeat_) {
      changed_.wait(lock);
    } else if (Clock::now() < due) {
      changed_.wait_until(lock, due);
    } else if (is_reloading) {
      Motion motion{Business::kContinueReload};
      const std::exception_ptr failure = complaint_of([&] { call_meeting(motion); });
      if (failure) meetings_.call_off_reload(failure);
      changed_.notify_all();
    } else {
      // If the group broke, the next call says so.
      complaint_of([&] { try_step([&] { take_empty_turn(false); }); });
      last_turn_ = Clock::now();
    }
  }
}

bool Group::take_empty_turn(bool leaving, const std::exception_ptr& complaint) {
  if (on_host_) return take_turn(*on_host_, false, leaving, complaint);
  GpuCarrier on_gpu(setup_);
  return take_turn(on_gpu, false, leaving, complaint);
}

bool Group::take_turn(Carrier& carrier, bool has_batch, bool leaving,
                      const std::exception_ptr& complaint) {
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
      failure = complaint_of([&] {
        if (is_first && same_batch) own.request_digest = carrier.request_digest();
        own.has_more = carrier.advance();
        own.has_batch = 1;
      });
    }
    const bool asking = own.has_batch != 0;

    Round round(communicator_, "lookup");
    heard = confer(round, own, asking ? &carrier : nullptr,
                   same_batch && failure ? failure : complaint);
    loads.resize(heard.size());
    std::ranges::transform(heard, loads.begin(), &Status::load);
    without_fail(round, "ids", [&] {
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

std::vector<Group::Status> Group::confer(Round& round, Status own, const Carrier* asker,
                                         const std::exception_ptr& complaint) const {
  const size_t ranks = setup_.quotas.size();
  own.has_complaint = complaint ? 1 : 0;
  std::vector<Note> notes(ranks);
  for (size_t rank = 0; rank < ranks; ++rank) {
    if (asker != nullptr && !setup_.same_batch) own.load = asker->load_for(static_cast<int>(rank));
    notes[rank] = std::bit_cast<Note>(own);
  }
  notes = round.confer(notes);
  std::vector<Status> heard(ranks);
  for (size_t rank = 0; rank < ranks; ++rank) {
    heard[rank] = std::bit_cast<Status>(notes[rank]);
    if (heard[rank].version_digest == heard[0].version_digest) continue;
    refuse("ranks 0 and {} called models with different weights or plans", rank);
  }
  if (std::ranges::any_of(heard, [](const Status& s) { return s.business != Business::kNone; })) {
    Summons summons{std::vector<Business>(ranks)};
    std::ranges::transform(heard, summons.business.begin(), &Status::business);
    throw std::move(summons);
  }
  if (std::ranges::any_of(heard, &Status::has_complaint)) round.confer(Note{}, complaint);
  for (size_t rank = 0; setup_.same_batch && rank < ranks; ++rank) {
    if (heard[rank].has_batch != heard[0].has_batch ||
        heard[rank].request_digest != heard[0].request_digest) {
      refuse("serving is same_batch, but ranks 0 and {} have different batches or outputs", rank);
    }
  }
  return heard;
}

}  // namespace shardwright
