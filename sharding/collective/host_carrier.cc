#include "shardwright/sharding/collective/host_carrier.h"

#include <algorithm>
#include <utility>

#include "shardwright/sharding/collective/fingerprint.h"
#include "shardwright/sharding/cpu/input_dist.h"
#include "shardwright/sharding/cpu/output_dist.h"

namespace shardwright {

HostCarrier::HostCarrier(const CarrierSetup& setup, std::shared_ptr<Executor> executor)
    : setup_(setup),
      executor_(std::move(executor)),
      answerer_(*setup.weights, static_cast<int>(setup.quotas.size())),
      send_(setup.quotas.size()),
      receive_(setup.quotas.size()) {}

void HostCarrier::ask(const Request& request) {
  request_ = &request;
  is_first_piece_ = true;
}

bool HostCarrier::advance() {
  if (is_first_piece_) piece_.start(request_->routes, request_->batch);
  piece_.advance(setup_.quotas);
  if (!setup_.same_batch) write_questions(piece_, questions_out_);
  answers_in_.lay_out(piece_.shared_region() + 1,
                      [&](size_t region) { return piece_.answer_bytes(region); });
  return !piece_.is_last();
}

uint64_t HostCarrier::request_digest() const {
  return digest_request(request_->routes, request_->batch);
}

Load HostCarrier::load_for(int rank) const {
  return {std::ssize(questions_out_[rank]), piece_.answer_bytes(rank)};
}

void HostCarrier::carry(Round& round, std::span<const Load> heard, bool asking) {
  if (!setup_.same_batch) exchange_answers(round, heard, asking);
  if (!asking) return;
  if (setup_.same_batch) share_answers(round);
  or_abandon(round, "outputs",
             [&] { assemble(piece_, answers_in_, request_->matrices, *executor_); });
  is_first_piece_ = false;
}

void HostCarrier::exchange_answers(Round& round, std::span<const Load> heard, bool asking) {
  const size_t ranks = heard.size();
  const auto own = static_cast<size_t>(setup_.rank);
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
  or_abandon(round, "ids", [&] {
    questions_in_.lay_out(ranks, [&](size_t r) { return r == own ? 0 : heard[r].question_bytes; });
    answers_out_.lay_out(ranks, [&](size_t r) { return r == own ? 0 : heard[r].answer_bytes; });
  });
  step("ids", asking ? &questions_out_ : nullptr, &questions_in_);

  or_abandon(round, "outputs", [&] {
    answerer_.clear();
    for (size_t rank = 0; rank < ranks; ++rank) {
      answerer_.add_message(static_cast<int>(rank), questions_in_[rank], answers_out_[rank]);
    }
    if (asking) answerer_.add_message(setup_.rank, questions_out_[own], answers_in_[own]);
    answerer_.run(*executor_);
    if (asking && is_first_piece_) request_->look_up_at_hand();
  });
  step("outputs", &answers_out_, asking ? &answers_in_ : nullptr);
}

void HostCarrier::share_answers(Round& round) {
  const auto own = static_cast<size_t>(setup_.rank);
  const MutableBytes partial_sums = answers_in_[piece_.shared_region()];
  or_abandon(round, "outputs", [&] {
    std::ranges::fill(partial_sums, std::byte{0});  // For tables of which this rank has no part.
    answerer_.clear();
    answerer_.add_own_legs(piece_, answers_in_);
    answerer_.run(*executor_);
    if (is_first_piece_) request_->look_up_at_hand();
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
