#include "shardwright/sharding/group/group.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "shardwright/comm/together.h"
#include "shardwright/core/error.h"
#include "shardwright/sharding/group/assembly.h"
#include "shardwright/sharding/group/fingerprint.h"
#include "shardwright/sharding/group/questions.h"

namespace shardwright {
namespace {

// Work between two steps. A rank that fails there cannot send what the others are waiting for.
template <typename Work>
void without_fail(Round& round, std::string_view step, const Work& work) {
  try {
    work();
  } catch (const std::exception& error) {
    round.abandon(step, error.what());
  }
}

}  // namespace

// A round's header, from one rank to another.
struct Group::Status {
  int64_t question_bytes = 0;
  int64_t answer_bytes = 0;
  int64_t has_batch = 0;
  int64_t has_more = 0;  // Pieces of it, after this one.
  int64_t is_leaving = 0;
  uint64_t version = 0;
  uint64_t request_digest = 0;  // Under same_batch.
  int64_t unused = 0;
};

Group::Group(const LoadedRank& loaded, const RuntimeOptions& options)
    : communicator_(options.group.communicator),
      weights_(loaded.weights),
      executor_(options.executor),
      route_options_{communicator_->rank(), communicator_->world_size(),
                     loaded.topology.serving == Serving::kSameBatch, options.group.wire_dtype},
      version_(loaded.version),
      quotas_(loaded.quotas),
      answerer_(*weights_, communicator_->world_size()),
      send_(communicator_->world_size()),
      receive_(communicator_->world_size()) {
  const std::lock_guard lock(mutex_);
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
  take_turn(&request, false);
}

void Group::sit_out(const std::exception_ptr& reason) {
  const std::lock_guard lock(mutex_);
  require_running();
  take_turn(nullptr, false, route_options_.same_batch ? reason : nullptr);
}

void Group::leave() {
  const std::lock_guard lock(mutex_);
  while (!stopped_) stopped_ = take_turn(nullptr, true);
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
    complaint_of([&] { take_turn(nullptr, false); });  // If the group broke, the next call says so.
    last_turn_ = std::chrono::steady_clock::now();
  }
}

bool Group::take_turn(const Request* request, bool leaving, const std::exception_ptr& complaint) {
  const bool same_batch = route_options_.same_batch;
  const Request* at_hand = request;
  std::exception_ptr failure;  // Of this rank's request alone.
  std::vector<Status> heard;
  const auto any = [&](int64_t Status::* flag) { return std::ranges::any_of(heard, flag); };
  do {
    Status own{.is_leaving = leaving, .version = version_};
    asking_ = false;
    if (request != nullptr) {
      failure = complaint_of([&] {
        if (at_hand != nullptr) piece_.start(request->routes, request->batch);
        if (at_hand && same_batch)
          own.request_digest = digest_request(request->routes, request->batch);
        piece_.advance(quotas_);
        if (!same_batch) write_questions(piece_, questions_out_);
        answers_in_.lay_out(piece_.shared_region() + 1,
                            [&](size_t region) { return piece_.answer_bytes(region); });
        asking_ = true;
      });
      own.has_batch = asking_;
      own.has_more = asking_ && !piece_.is_last();
    }

    Round round(*communicator_, "lookup");
    heard = confer(round, own, same_batch && failure ? failure : complaint);
    if (!same_batch) {
      exchange_answers(round, heard, asking_ ? at_hand : nullptr);
    } else if (asking_) {
      share_answers(round, at_hand);
    }
    if (asking_) {
      without_fail(round, "outputs",
                   [&] { assemble(piece_, answers_in_, request->matrices, *executor_); });
    }
    at_hand = nullptr;
    if (!own.has_more) request = nullptr;
  } while (any(&Status::has_more));

  last_turn_ = std::chrono::steady_clock::now();
  if (!leaving && !same_batch && !heartbeat_.joinable() && any(&Status::is_leaving)) {
    heartbeat_ = std::thread(&Group::keep_in_touch, this);
  }
  if (failure) std::rethrow_exception(failure);
  return std::ranges::all_of(heard, &Status::is_leaving);
}

std::vector<Group::Status> Group::confer(Round& round, Status own,
                                         const std::exception_ptr& complaint) {
  const size_t ranks = send_.size();
  std::vector<Note> notes(ranks);
  for (size_t rank = 0; rank < ranks; ++rank) {
    if (asking_ && !route_options_.same_batch) {
      own.question_bytes = std::ssize(questions_out_[rank]);
      own.answer_bytes = piece_.answer_bytes(rank);
    }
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

void Group::exchange_answers(Round& round, std::span<const Status> heard, const Request* at_hand) {
  const size_t ranks = heard.size();
  const auto own = static_cast<size_t>(route_options_.rank);
  // What a rank asks of itself stays where it is.
  const auto step = [&](std::string_view name, const RankBuffers* out, const RankBuffers* in) {
    bool moves = false;
    for (size_t rank = 0; rank < ranks; ++rank) {
      send_[rank] = out != nullptr && rank != own ? (*out)[rank] : Bytes();
      receive_[rank] = in != nullptr && rank != own ? (*in)[rank] : MutableBytes();
      moves |= !send_[rank].empty() || !receive_[rank].empty();
    }
    if (moves) round.exchange(name, send_, receive_);
  };
  without_fail(round, "ids", [&] {
    questions_in_.lay_out(ranks, [&](size_t r) { return r == own ? 0 : heard[r].question_bytes; });
    answers_out_.lay_out(ranks, [&](size_t r) { return r == own ? 0 : heard[r].answer_bytes; });
  });
  step("ids", asking_ ? &questions_out_ : nullptr, &questions_in_);

  without_fail(round, "outputs", [&] {
    answerer_.clear();
    for (size_t rank = 0; rank < ranks; ++rank) {
      answerer_.add_message(static_cast<int>(rank), questions_in_[rank], answers_out_[rank]);
    }
    if (asking_) answerer_.add_message(route_options_.rank, questions_out_[own], answers_in_[own]);
    answerer_.run(*executor_);
    if (at_hand != nullptr) at_hand->look_up_at_hand();
  });
  step("outputs", &answers_out_, asking_ ? &answers_in_ : nullptr);
}

void Group::share_answers(Round& round, const Request* at_hand) {
  const auto own = static_cast<size_t>(route_options_.rank);
  const MutableBytes partial_sums = answers_in_[piece_.shared_region()];
  without_fail(round, "outputs", [&] {
    std::ranges::fill(partial_sums, std::byte{0});  // For tables of which this rank has no part.
    answerer_.clear();
    answerer_.add_own_legs(piece_, answers_in_);
    answerer_.run(*executor_);
    if (at_hand != nullptr) at_hand->look_up_at_hand();
  });
  bool moves = false;
  for (size_t rank = 0; rank < send_.size(); ++rank) {
    send_[rank] = rank == own ? Bytes() : answers_in_[own];
    receive_[rank] = rank == own ? MutableBytes() : answers_in_[rank];
    moves |= !answers_in_[rank].empty();
  }
  if (moves) round.exchange("outputs", send_, receive_);
  if (partial_sums.empty()) return;
  round.all_reduce("partial sums",
                   MutableTensorView::vector(partial_sums.data(), ScalarType::kFloat32,
                                             std::ssize(partial_sums) / int64_t{sizeof(float)}));
}

}  // namespace shardwright
