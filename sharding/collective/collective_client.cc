#include "shardwright/sharding/collective/collective_client.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "shardwright/comm/together.h"
#include "shardwright/core/error.h"
#include "shardwright/core/read_error.h"
#include "shardwright/sharding/store/gpu_ranks.h"

namespace shardwright {

// From one rank to another.
struct CollectiveClient::Header {
  MessageSizes sizes;
  VersionId version;
  uint64_t batch_digest = 0;  // Under same_batch.
  ChangeKind change = ChangeKind::kNone;
  uint8_t has_batch = 0;
  uint8_t has_more = 0;  // Micro-batches, after this one.
  uint8_t is_leaving = 0;
  uint8_t has_error = 0;  // It is told only if there is no change.
  uint8_t is_pinned = 0;
  std::array<uint8_t, 7> unused = {};
};

// It holds the turn or, once it has released that, keeps changes to the weights out.
struct CollectiveClient::Call {
  static inline thread_local const Call* innermost = nullptr;

  explicit Call(CollectiveClient& own) : client(own), turn(own.mutex_) { innermost = this; }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { innermost = outer; }

  const CollectiveClient& client;
  const Call* const outer = innermost;
  std::unique_lock<FairMutex> turn;
  std::optional<PhaseFairMutex::ReadLock> reading;
};

CollectiveClient::CollectiveClient(LiveWeights& live, const RuntimeOptions& options,
                                   MakeService make_service)
    : live_(live),
      options_(options),
      communicator_(*options.group.communicator),
      same_batch_(live.topology().serving == Serving::kSameBatch),
      make_service_(std::move(make_service)),
      changes_(live, options, [this] { adopt_version(); }) {
  const std::lock_guard lock(mutex_);
  adopt_version();
  has_heartbeat_ = live.topology().serving == Serving::kFrontEnd;
  if (has_heartbeat_) start_watching();
}

CollectiveClient::~CollectiveClient() {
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

void CollectiveClient::adopt_version() {
  exchange_.reset();
  service_.reset();
  version_ = live_.current();
  service_ = make_service_(*version_);
  const int rank = communicator_.rank();
  GpuRanks* const gpus = version_->weights->gpus();
  exchange_.emplace(
      RoundExchange::Setup{service_.get(), gpus == nullptr ? nullptr : gpus->at(rank).stream.get(),
                           rank, same_batch_, version_->weights->reads_files(),
                           gpus == nullptr ? &communicator_.backend_for({}) : nullptr});
}

void CollectiveClient::require_running() const {
  if (stopped_) refuse("the group has stopped, and takes no more batches or changes");
}

// Such a call could apply a change, which would wait for the outer one.
void CollectiveClient::require_no_call() const {
  for (const Call* call = Call::innermost; call != nullptr; call = call->outer) {
    if (&call->client == this) refuse_reentry();
  }
}

void CollectiveClient::run(const std::function<void()>& request) {
  require_no_call();
  Call call(*this);
  require_running();
  if (is_leaving_) refuse("this rank has stopped, and takes no more batches");
  while (!try_turn(request, &call)) {
  }
}

// Under same_batch one response goes to all ranks. A small one is quicker to copy.
Memory CollectiveClient::lend_to(int rank, int64_t bytes) const {
  constexpr int64_t kLeastLentBytes = 8 << 10;
  if (same_batch_ || bytes < kLeastLentBytes) return nullptr;
  SharedBuffers* const shared = exchange_->buffers_shared_with(rank);
  return shared == nullptr ? nullptr : shared->lend(bytes);
}

// A rank that waits for its disk must give up before the others give up on it.
Deadline CollectiveClient::deadline_from_now() const {
  return Clock::now() + communicator_.timeout() / (version_->weights->reads_files() ? 2 : 1);
}

Deadline CollectiveClient::release() {
  finish_turn(nullptr);  // Other ranks' micro-batches may take any time.
  const Deadline deadline = deadline_from_now();
  call_->reading.emplace(live_.weights_mutex());
  call_->turn.unlock();
  return deadline;
}

void CollectiveClient::sit_out() {
  run([] {});
}

void CollectiveClient::leave() {
  require_no_call();
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    is_leaving_ = true;
    const auto failure = error_of([&] {
      try {
        stopped_ = try_turn([] {}) && are_all_leaving_;
      } catch (const ReadError&) {  // NOLINT(bugprone-empty-catch): it fails the callers' requests.
      }
    });
    if (failure) {
      is_leaving_ = false;
      changed_.notify_all();
      std::rethrow_exception(failure);
    }
    // An update or a reload of this rank's gets its chance here.
    lock.unlock();
    lock.lock();
  }
  changes_.cancel_reload(error_of([&] { require_running(); }));
  changed_.notify_all();
}

bool CollectiveClient::try_turn(const std::function<void()>& request, Call* call) {
  std::optional<ChangePending> pending;
  try {
    is_turn_over_ = false;
    call_ = call;
    const std::exception_ptr error = error_of(request);
    if (call == nullptr || call->turn.owns_lock()) finish_turn(error);
    if (error) std::rethrow_exception(error);
    return true;
  } catch (ChangePending& heard) {
    pending = std::move(heard);
  }
  apply_change(*pending, nullptr);
  return false;
}

void CollectiveClient::finish_turn(const std::exception_ptr& error) {
  while (!is_turn_over_) {
    start_round({}, {}, same_batch_ ? error : nullptr);
    finish();
  }
}

void CollectiveClient::start(const MicroBatch& batch) {
  start_round({.batch_digest = batch.digest, .has_batch = 1, .has_more = !batch.is_last},
              batch.messages, nullptr);
  live_.pins().mark_used();
}

void CollectiveClient::start_round(Header own, std::span<const RankMessage> messages,
                                   const std::exception_ptr& error) {
  is_turn_over_ = true;  // It stays so if the round fails, which it then does on every rank.
  auto round = std::make_unique<Round>(communicator_, "lookup");
  const std::vector<Header> heard = exchange_headers(*round, own, messages, error);
  is_last_round_ = std::ranges::none_of(heard, &Header::has_more);
  are_all_leaving_ = std::ranges::all_of(heard, &Header::is_leaving);
  or_abandon(*round, "header", [&] {
    if (is_leaving_ || same_batch_ || std::ranges::none_of(heard, &Header::is_leaving)) return;
    if (!std::exchange(has_heartbeat_, true)) start_watching();
  });
  std::vector<MessageSizes> sizes(heard.size());
  std::ranges::transform(heard, sizes.begin(), &Header::sizes);
  deadline_ = deadline_from_now();
  exchange_->start(*round, sizes, messages,
                   {.version = heard.front().version, .deadline = deadline_});
  round_ = std::move(round);
}

void CollectiveClient::finish() {
  const std::unique_ptr<Round> round = std::move(round_);
  if (!round) return;
  exchange_->finish(*round);
  is_turn_over_ = is_last_round_;
  last_turn_ = Clock::now();
}

std::vector<CollectiveClient::Header> CollectiveClient::exchange_headers(
    Round& round, Header own, std::span<const RankMessage> messages,
    const std::exception_ptr& error) const {
  const size_t ranks = communicator_.world_size();
  own.version = version_->id;
  own.is_leaving = is_leaving_;
  own.has_error = error ? 1 : 0;
  own.is_pinned = live_.pins().are_used();
  std::vector<HeaderPayload> payloads(ranks, std::bit_cast<HeaderPayload>(own));
  for (const RankMessage& message : messages) {
    if (same_batch_ || message.rank == communicator_.rank()) continue;
    own.sizes = exchange_->sizes_of(message);
    payloads[message.rank] = std::bit_cast<HeaderPayload>(own);
  }
  payloads = round.exchange_headers(payloads);

  std::vector<Header> heard(ranks);
  for (size_t rank = 0; rank < ranks; ++rank) {
    heard[rank] = std::bit_cast<Header>(payloads[rank]);
    if (heard[rank].version == heard[0].version) continue;
    refuse("ranks 0 and {} called models with different weights or plans", rank);
  }
  if (std::ranges::any_of(heard, [](const Header& h) { return h.change != ChangeKind::kNone; })) {
    ChangePending pending;
    for (const Header& header : heard) pending.kinds.push_back(header.change);
    pending.is_pinned = std::ranges::any_of(heard, &Header::is_pinned);
    throw std::move(pending);
  }
  if (std::ranges::any_of(heard, &Header::has_error))
    round.exchange_headers(HeaderPayload{}, error);
  for (size_t rank = 0; same_batch_ && rank < ranks; ++rank) {
    if (heard[rank].has_batch != heard[0].has_batch ||
        heard[rank].batch_digest != heard[0].batch_digest) {
      refuse("serving is same_batch, but ranks 0 and {} have different batches or outputs", rank);
    }
  }
  return heard;
}

ChangeReport CollectiveClient::update_rows(const std::vector<RowUpdate>& update,
                                           const std::exception_ptr& error) {
  return make_change({.kind = ChangeKind::kUpdate, .update = &update, .error = error});
}

ChangeReport CollectiveClient::reload(const ReloadRequest& request) {
  return make_change({.kind = ChangeKind::kStartReload, .reload = &request});
}

ChangeReport CollectiveClient::make_change(ChangeRequest request) {
  require_no_call();
  std::optional<Clock::time_point> pinned_since;
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !changes_.is_reloading(); });
    require_running();
    ask_for_change(request);
    lock.unlock();
    if (request.outcome.valid()) return request.outcome.get().report;
    pinned_since = pinned_since.value_or(Clock::now());
    Pins::check_timeout(*pinned_since, options_.pin_timeout);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void CollectiveClient::ask_for_change(ChangeRequest& own) {
  try {
    Round round(communicator_, "lookup");
    exchange_headers(round, {.change = own.kind}, {}, nullptr);
  } catch (const ChangePending& pending) {
    apply_change(pending, &own);
  }
}

void CollectiveClient::apply_change(const ChangePending& pending, ChangeRequest* own) {
  changes_.apply(pending, own);
  last_turn_ = Clock::now();
  if (changes_.is_reloading()) {
    if (const auto failure = error_of([&] { start_watching(); })) changes_.cancel_reload(failure);
  }
  changed_.notify_all();
}

void CollectiveClient::start_watching() {
  if (!watcher_.joinable()) watcher_ = std::thread(&CollectiveClient::watch, this);
  changed_.notify_all();
}

void CollectiveClient::watch() {
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    const bool is_reloading = changes_.is_reloading();
    const Clock::time_point due =
        is_reloading ? changes_.next_due() : last_turn_ + heartbeat_interval(communicator_);
    if (!is_reloading && (!has_heartbeat_ || is_leaving_)) {
      changed_.wait(lock);
    } else if (Clock::now() < due) {
      changed_.wait_until(lock, due);
    } else if (is_reloading) {
      ChangeRequest request{ChangeKind::kContinueReload};
      const std::exception_ptr failure = error_of([&] { ask_for_change(request); });
      if (failure) changes_.cancel_reload(failure);
      changed_.notify_all();
    } else {
      error_of([&] { try_turn([] {}); });  // If the group broke, the next call says so.
      last_turn_ = Clock::now();
    }
  }
}

}  // namespace shardwright
