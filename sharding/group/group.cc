#include "shardwright/sharding/group/group.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "shardwright/comm/together.h"
#include "shardwright/core/error.h"
#include "shardwright/sharding/device/gpu_carrier.h"

namespace shardwright {

// A round's header, from one rank to another.
struct Group::Status {
  Load load;
  int64_t has_batch = 0;
  int64_t has_more = 0;  // Pieces of it, after this one.
  int64_t is_leaving = 0;
  uint64_t version = 0;
  uint64_t request_digest = 0;  // Under same_batch.
};

Group::Group(const LoadedRank& loaded, const RuntimeOptions& options)
    : communicator_(options.group.communicator),
      setup_{loaded.weights, communicator_->rank(), loaded.topology.serving == Serving::kSameBatch,
             loaded.quotas},
      route_options_{communicator_->rank(), communicator_->world_size(), setup_.same_batch,
                     options.group.wire_dtype},
      version_(loaded.version) {
  const std::lock_guard lock(mutex_);
  if (loaded.weights->gpus() == nullptr) on_host_.emplace(setup_, options.executor);
  if (loaded.topology.serving == Serving::kFrontEnd) {
    heartbeat_ = std::thread(&Group::keep_in_touch, this);
  }
}

Group::~Group() {
  if (!heartbeat_.joinable()) return;
  complaint_of([&] { leave(); });  // A broken group needs no stopping.
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  stopping_.notify_all();
  heartbeat_.join();
}

void Group::require_running() const {
  if (stopped_) refuse("the group has stopped, and takes no more batches");
}

void Group::look_up(const Request& request) {
  const std::lock_guard lock(mutex_);
  require_running();
  on_host_->ask(request);
  take_turn(*on_host_, true, false);
}

void Group::look_up(Carrier& carrier) {
  const std::lock_guard lock(mutex_);
  require_running();
  take_turn(carrier, true, false);
}

void Group::sit_out(const std::exception_ptr& reason) {
  const std::lock_guard lock(mutex_);
  require_running();
  take_empty_turn(false, route_options_.same_batch ? reason : nullptr);
}

void Group::leave() {
  const std::lock_guard lock(mutex_);
  while (!stopped_) stopped_ = take_empty_turn(true);
  stopping_.notify_all();
}

void Group::keep_in_touch() {
  const auto interval = heartbeat_interval(*communicator_);
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    if (std::chrono::steady_clock::now() < last_turn_ + interval) {
      stopping_.wait_until(lock, last_turn_ + interval);
      continue;
    }
    complaint_of([&] { take_empty_turn(false); });  // If the group broke, the next call says so.
    last_turn_ = std::chrono::steady_clock::now();
  }
}

bool Group::take_empty_turn(bool leaving, const std::exception_ptr& complaint) {
  if (on_host_) return take_turn(*on_host_, false, leaving, complaint);
  GpuCarrier on_gpu(setup_);
  return take_turn(on_gpu, false, leaving, complaint);
}

bool Group::take_turn(Carrier& carrier, bool has_batch, bool leaving,
                      const std::exception_ptr& complaint) {
  const bool same_batch = setup_.same_batch;
  bool is_first = true;
  std::exception_ptr failure;  // Of this rank's request alone.
  std::vector<Status> heard;
  std::vector<Load> loads;
  const auto any = [&](int64_t Status::* flag) { return std::ranges::any_of(heard, flag); };
  do {
    Status own{.is_leaving = leaving, .version = version_};
    if (has_batch) {
      failure = complaint_of([&] {
        if (is_first && same_batch) own.request_digest = carrier.request_digest();
        own.has_more = carrier.advance();
        own.has_batch = 1;
      });
    }
    const bool asking = own.has_batch != 0;

    Round round(*communicator_, "lookup");
    heard = confer(round, own, asking ? &carrier : nullptr,
                   same_batch && failure ? failure : complaint);
    loads.resize(heard.size());
    std::ranges::transform(heard, loads.begin(), &Status::load);
    carrier.carry(round, loads, asking);
    is_first = false;
    has_batch = own.has_more != 0;
  } while (any(&Status::has_more));

  last_turn_ = std::chrono::steady_clock::now();
  if (!leaving && !same_batch && !heartbeat_.joinable() && any(&Status::is_leaving)) {
    heartbeat_ = std::thread(&Group::keep_in_touch, this);
  }
  if (failure) std::rethrow_exception(failure);
  return std::ranges::all_of(heard, &Status::is_leaving);
}

std::vector<Group::Status> Group::confer(Round& round, Status own, const Carrier* asker,
                                         const std::exception_ptr& complaint) const {
  const size_t ranks = setup_.quotas.size();
  std::vector<Note> notes(ranks);
  for (size_t rank = 0; rank < ranks; ++rank) {
    if (asker != nullptr && !setup_.same_batch) own.load = asker->load_for(static_cast<int>(rank));
    notes[rank] = std::bit_cast<Note>(own);
  }
  notes = round.confer(notes, complaint);
  std::vector<Status> heard(ranks);
  for (size_t rank = 0; rank < ranks; ++rank) {
    const Status& theirs = heard[rank] = std::bit_cast<Status>(notes[rank]);
    if (theirs.version != heard[0].version) {
      refuse("ranks 0 and {} called models with different weights or plans", rank);
    }
    if (!route_options_.same_batch) continue;
    if (theirs.has_batch != heard[0].has_batch ||
        theirs.request_digest != heard[0].request_digest) {
      refuse("serving is same_batch, but ranks 0 and {} have different batches or outputs", rank);
    }
  }
  return heard;
}

}  // namespace shardwright
