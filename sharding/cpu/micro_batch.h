// The part of a batch that one round carries, measured: what each rank is sent, and what it
// answers. A batch that fits the buffers is one piece. A larger one is cut at the same fraction of
// every feature's bags.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/sharding/collective/message.h"
#include "shardwright/sharding/collective/routes.h"
#include "shardwright/sharding/lookup/bound_batch.h"

namespace shardwright {

// Reused from call to call.
class MicroBatch {
 public:
  struct FeaturePart {
    int64_t begin = 0;      // Among the feature's bags.
    int64_t first_bag = 0;  // In the batch.
    int64_t bags = 0;
    int64_t first_id = 0;
    int64_t ids = 0;
  };

  // Where a stream lies in its message.
  struct StreamPart {
    int64_t first_bag = 0;
    int64_t first_id = 0;
    int64_t ids = 0;
  };

  // Where a leg's answer lies.
  struct LegPart {
    size_t region = 0;  // Its rank's or, for partial sums under same_batch, shared_region().
    int64_t at = 0;     // In bytes.
    int64_t rows = 0;
  };

  // Both must outlive the calls below.
  void start(const Routes& routes, const BoundBatch& batch);

  // Moves on to the next piece: one whose ids and answers take at most quotas[r] bytes on each rank
  // r, unless it is down to one bag of each feature.
  void advance(std::span<const int64_t> quotas);
  bool is_last() const { return end_ == kWhole; }

  const Routes& routes() const { return *routes_; }
  const BoundBatch& batch() const { return *batch_; }
  const FeaturePart& feature(size_t index) const { return features_[index]; }
  const StreamPart& stream(size_t index) const { return streams_[index]; }
  const LegPart& leg(size_t index) const { return legs_[index]; }
  const MessageHead& head(size_t rank) const { return heads_[rank]; }
  size_t shared_region() const { return heads_.size(); }
  int64_t answer_bytes(size_t region) const { return answer_bytes_[region]; }

  // For each id of a routed ask, which of its legs owns it, or -1 if it adds nothing.
  std::span<const int32_t> owners(size_t ask) const;

 private:
  static constexpr int64_t kWhole = int64_t{1} << 62;

  // Returns whether the piece could be cut further.
  bool cut_features();
  void route(size_t ask_index);
  void lay_out_messages();
  bool fits(std::span<const int64_t> quotas) const;

  const Routes* routes_ = nullptr;
  const BoundBatch* batch_ = nullptr;
  // As fractions of kWhole. The width is a power of two that divides both.
  int64_t begin_ = 0;
  int64_t end_ = 0;

  std::vector<FeaturePart> done_;  // The previous piece's.
  std::vector<FeaturePart> features_;
  std::vector<StreamPart> streams_;
  std::vector<LegPart> legs_;
  std::vector<MessageHead> heads_;
  std::vector<int64_t> answer_bytes_;
  std::vector<int64_t> load_bytes_;  // By rank.
  std::vector<int32_t> owners_;
  std::vector<size_t> first_owners_;  // By ask.
};

}  // namespace shardwright
