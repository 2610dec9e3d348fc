// Carries rounds in host memory. Under same_batch their steps are an all-gather, and an all-reduce
// of partial sums.

#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "shardwright/core/executor.h"
#include "shardwright/sharding/collective/round_exchange.h"
#include "shardwright/sharding/cpu/cpu_shard_service.h"
#include "shardwright/sharding/cpu/micro_batch.h"
#include "shardwright/sharding/lookup/rank_buffers.h"

namespace shardwright {

// A batch that has passed every check.
struct Request {
  const Routes& routes;
  const BoundBatch& batch;
  std::span<const MutableTensorView> matrices;
  std::function<void()> look_up_at_hand;  // Called once, while the other ranks are at work.
};

// Reused from turn to turn, with its buffers.
class HostCarrier final : public Carrier {
 public:
  // `setup` must outlive it.
  HostCarrier(const CarrierSetup& setup, std::shared_ptr<Executor> executor);

  // For the next turn, which `request` must outlast.
  void ask(const Request& request);

  bool advance() override;
  uint64_t request_digest() const override;
  Load load_for(int rank) const override;
  void carry(Round& round, std::span<const Load> heard, bool asking) override;

 private:
  void exchange_answers(Round& round, std::span<const Load> heard, bool asking);
  void share_answers(Round& round);

  const CarrierSetup& setup_;
  const std::shared_ptr<Executor> executor_;

  const Request* request_ = nullptr;
  bool is_first_piece_ = false;
  MicroBatch piece_;
  CpuShardService answerer_;
  RankBuffers questions_out_;
  RankBuffers questions_in_;
  RankBuffers answers_out_;
  RankBuffers answers_in_;
  std::vector<Bytes> send_;
  std::vector<MutableBytes> receive_;
};

}  // namespace shardwright
