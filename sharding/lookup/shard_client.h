// Takes a caller's requests to the ranks that hold the shards, and brings the responses back.

#pragma once

#include <cstdint>
#include <exception>
#include <span>
#include <utility>

#include "shardwright/core/deadline.h"
#include "shardwright/core/device.h"
#include "shardwright/sharding/lookup/message.h"

namespace shardwright {

// The part of a batch that travels at once. A batch that fits the ranks' buffers is one.
struct MicroBatch {
  std::span<const RankMessage> messages;  // At most one for each rank.
  bool is_last = true;
  uint64_t digest = 0;  // Under same_batch, for the ranks to compare.
};

// Thrown by send(), with nothing sent, if the weights must change first. Whoever started the call
// makes the change, and then makes the call again.
struct RestartRequest : std::exception {};

// For one call at a time, which sends at least one micro-batch and waits for each in turn.
class ShardClient {
 public:
  // Dropping it waits too, since other ranks may still be using the messages' memory.
  class [[nodiscard]] Pending {
   public:
    explicit Pending(ShardClient& client) : client_(&client) {}
    Pending(Pending&& other) noexcept : client_(std::exchange(other.client_, nullptr)) {}
    ~Pending() {
      try {
        wait();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): another is on its way up.
      }
    }

    // Afterwards the responses are in place. On a GPU, that holds in the caller's stream order.
    void wait() {
      if (client_ != nullptr) std::exchange(client_, nullptr)->finish();
    }

   private:
    ShardClient* client_;
  };

  virtual ~ShardClient() = default;

  // A message's two blocks may take this much, or more if it is down to one bag of each lookup.
  virtual int64_t room_bytes(int rank) const = 0;
  // What the client needs at the start of a request for each lookup, to describe it.
  virtual int64_t label_bytes() const = 0;
  // Whether every rank can answer with stored rows (core/routing.h).
  virtual bool carries_stored_rows() const { return false; }
  // Host memory that the rank can write its response to in place, or null.
  virtual Memory lend_to(int /*rank*/, int64_t /*bytes*/) const { return nullptr; }
  // After send(): when the caller must stop waiting for its own lookups.
  virtual Deadline deadline() const { return Deadline::max(); }

  // Whether other calls are waiting for this one to finish with the client.
  virtual bool has_waiting_calls() { return false; }
  // After the last wait(): lets the next call use the client, while this one finishes by itself on
  // the same version of the weights. Returns the deadline for that.
  virtual Deadline release() { return deadline(); }

  // The caller does its own lookups between this and wait(). The messages must last until then.
  Pending send(const MicroBatch& batch) {
    Pending pending(*this);
    start(batch);
    return pending;
  }

 private:
  virtual void start(const MicroBatch& batch) = 0;
  // Also called after a start() that threw.
  virtual void finish() = 0;
};

}  // namespace shardwright
