#include "shardwright/server/fleet/replica_client.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/proto_utils.h>

#include <algorithm>
#include <deque>
#include <random>

#include "shardwright/server/fleet/grpc_time.h"
#include "shardwright/server/protocol/shards.pb.h"

namespace shardwright::server {
namespace {

using shards::v1::LookupRequest;
using shards::v1::LookupResponse;
using enum Replica::Outcome;

// How often a call that waits looks at whether its replicas are still up.
constexpr Clock::duration kPatience = std::chrono::milliseconds(50);

struct RankCall;

struct Attempt {
  RankCall* call = nullptr;
  std::shared_ptr<Replica> replica;
  Clock::time_point start = Clock::now();
  bool is_pending = true;
  grpc::ClientContext context;
  LookupResponse response;
  grpc::Status status;
  std::unique_ptr<grpc::ClientAsyncResponseReader<LookupResponse>> reader;
};

struct RankCall {
  const RankMessage* message = nullptr;
  LookupRequest request;
  std::deque<Attempt> attempts;
  Clock::time_point look_again;
  bool is_answered = false;
  std::optional<Status> refusal;  // The last by a replica that has the state.
};

// At random, by weight. Null if none is left.
std::shared_ptr<Replica> pick_untried(const Replicas& replicas, const RankCall& call,
                                      uint64_t state) {
  thread_local std::minstd_rand random(std::random_device{}());
  std::shared_ptr<Replica> picked;
  double total = 0;
  for (const std::shared_ptr<Replica>& replica : replicas) {
    if (std::ranges::count(call.attempts, replica, &Attempt::replica) > 0) continue;
    const double weight = replica->weight(state);
    total += weight;
    if (weight > 0 && std::bernoulli_distribution(weight / total)(random)) picked = replica;
  }
  return picked;
}

}  // namespace

// The calls of one micro-batch. This thread polls for their results, so no other is woken.
class ReplicaClient::Round {
 public:
  explicit Round(const ReplicaClient& client) : client_(client), pool_(client.pool_) {}
  Round(const Round&) = delete;
  Round& operator=(const Round&) = delete;

  ~Round() {
    for (RankCall& call : calls_) {
      for (Attempt& attempt : call.attempts) {
        if (attempt.is_pending) attempt.context.TryCancel();
      }
    }
    void* tag = nullptr;
    for (bool ok = false; pending_ > 0 && queue().Next(&tag, &ok);)
      end(*static_cast<Attempt*>(tag), kOvertaken);
  }

  void send(const RankMessage& message) {
    RankCall& call = calls_.emplace_back();
    call.message = &message;
    call.request.set_state(client_.state_);
    call.request.set_lookups(message.lookups.data(), message.lookups.size_bytes());
    call.request.set_arrays(message.request.data(), message.request.size());
    call.request.set_response_bytes(std::ssize(message.response));
    advance(call);
  }

  void wait() {
    while (true) {
      RankCall* earliest = nullptr;
      for (RankCall& call : calls_) {
        if (!call.is_answered && (earliest == nullptr || call.look_again < earliest->look_again))
          earliest = &call;
      }
      if (earliest == nullptr) return;
      void* tag = nullptr;
      if (bool ok = false; queue().AsyncNext(&tag, &ok, to_timespec(earliest->look_again)) ==
                           grpc::CompletionQueue::GOT_EVENT) {
        conclude(*static_cast<Attempt*>(tag));
      } else {
        advance(*earliest);
      }
    }
  }

 private:
  static grpc::CompletionQueue& queue() {
    thread_local grpc::CompletionQueue own;
    return own;
  }

  // Sends the call to one more replica, if it has none to wait for or has waited for long enough.
  void advance(RankCall& call) {
    const int rank = call.message->rank;
    if (Clock::now() >= client_.deadline_)
      reject(Code::kLate, "the request's deadline passed while it waited for rank {}", rank);
    const bool is_waiting = std::ranges::any_of(call.attempts, [](const Attempt& attempt) {
      return attempt.is_pending && attempt.replica->is_up();
    });
    std::shared_ptr<Replica> replica = pick_untried(*pool_.replicas(rank), call, client_.state_);
    if (!replica && !is_waiting) {
      if (call.refusal) reject(call.refusal->code, "rank {}: {}", rank, call.refusal->message);
      throw StateLost();
    }
    Hedging& hedging = pool_.hedging(rank);
    if (!replica || (is_waiting && !hedging.try_hedge())) {
      call.look_again = Clock::now() + kPatience;
      return;
    }
    call.look_again = Clock::now() + hedging.delay();
    Attempt& attempt = call.attempts.emplace_back();
    attempt.call = &call;
    attempt.replica = std::move(replica);
    pool_.prepare(attempt.context, client_.deadline_);
    attempt.reader =
        grpc::TemplatedGenericStub<LookupRequest, LookupResponse>(attempt.replica->channel())
            .PrepareUnaryCall(&attempt.context, kLookupMethod, call.request, &queue());
    attempt.reader->StartCall();
    attempt.reader->Finish(&attempt.response, &attempt.status, &attempt);
    attempt.replica->begin_call();
    ++pending_;
  }

  void end(Attempt& attempt, Replica::Outcome outcome) {
    --pending_;
    attempt.is_pending = false;
    attempt.replica->end_call(outcome, Clock::now() - attempt.start);
  }

  void conclude(Attempt& attempt) {
    RankCall& call = *attempt.call;
    const std::string& rows = attempt.response.rows();
    const bool is_answer = attempt.status.ok() && rows.size() == call.message->response.size();
    end(attempt, is_answer ? kAnswered : kFailed);
    if (call.is_answered) return;
    if (is_answer) {
      std::ranges::copy(std::as_bytes(std::span(rows)), call.message->response.begin());
      call.is_answered = true;
      pool_.hedging(call.message->rank).count_answer(Clock::now() - attempt.start);
      return;
    }
    const std::string& why = attempt.status.error_message();
    switch (attempt.status.error_code()) {
      case grpc::DEADLINE_EXCEEDED:
        reject(Code::kLate, "the request's deadline passed while it waited for rank {}",
               call.message->rank);
      case grpc::NOT_FOUND:
        attempt.replica->set_lacking(client_.state_);
        break;
      case grpc::RESOURCE_EXHAUSTED:
        call.refusal = {Code::kOverloaded, why};
        break;
      case grpc::INVALID_ARGUMENT:
        call.refusal = {Code::kInvalid, why};
        break;
      case grpc::DATA_LOSS:
        call.refusal = {Code::kUnreadable, why};
        break;
      case grpc::OK:
      case grpc::INTERNAL:
        call.refusal = {Code::kInternal,
                        attempt.status.ok() ? "the response has the wrong size" : why};
        break;
      default:
        attempt.replica->set_down(why);
    }
    pool_.notify();
    advance(call);
  }

  const ReplicaClient& client_;
  ReplicaPool& pool_;
  std::deque<RankCall> calls_;
  int pending_ = 0;
};

void ReplicaClient::finish() {
  const std::span<const RankMessage> messages = std::exchange(messages_, {});
  int64_t bytes = 0;
  for (const RankMessage& message : messages)
    bytes += std::ssize(message.request) + std::ssize(message.response);
  memory_.resize(3 * bytes);  // Each is in the engine's buffer, in a message, and on the wire.
  Round round(*this);
  for (const RankMessage& message : messages) {
    if (pool_.has_rank(message.rank)) round.send(message);
  }
  for (const RankMessage& message : messages) {
    if (pool_.has_rank(message.rank)) continue;
    if (!own_.serve(state_, {.is_from_this_process = true,
                             .lookups = message.lookups,
                             .arrays = message.request,
                             .response = message.response})) {
      throw StateLost();
    }
  }
  round.wait();
}

}  // namespace shardwright::server
