// What moves a round's ids and outputs. The group decides when there is a round and tells the ranks
// its sizes; a carrier does the rest, in host memory or on a GPU.

#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "shardwright/comm/round.h"
#include "shardwright/sharding/store/resident_weights.h"

namespace shardwright {

// What one rank asks of another in a round.
struct Load {
  int64_t question_bytes = 0;
  int64_t answer_bytes = 0;
  int64_t questions = 0;  // Only between GPUs, whose hosts cannot read a message where it lies.
};

struct CarrierSetup {
  std::shared_ptr<const ResidentWeights> weights;
  int rank = 0;
  bool same_batch = false;
  std::vector<int64_t> quotas;  // As in Version.
};

// The first three are called only on a rank that has a batch.
class Carrier {
 public:
  virtual ~Carrier() = default;

  // Makes the batch's next piece ready, and returns whether another follows it.
  virtual bool advance() = 0;
  // Under same_batch, for the ranks to compare.
  virtual uint64_t request_digest() const = 0;
  virtual Load load_for(int rank) const = 0;

  // Takes the round's steps after its header: answers heard[r] for each rank r and, if `asking`,
  // gets the piece answered.
  virtual void carry(Round& round, std::span<const Load> heard, bool asking) = 0;
};

// Work between two steps. A rank that fails there cannot send what the others are waiting for.
template <typename Work>
void or_abandon(Round& round, std::string_view step, const Work& work) {
  try {
    work();
  } catch (const std::exception& error) {
    round.abandon(step, error.what());
  }
}

}  // namespace shardwright
