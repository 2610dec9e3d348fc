// A turn of a group whose ranks are GPUs. Ids and outputs go from GPU to GPU; only the round's
// header, and a label for each message, pass through a host.
//
// The back end has its own streams. So a block is handed to it only once the stream that fills it
// has finished, and it returns only once the block has arrived.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shardwright/sharding/collective/round_exchange.h"
#include "shardwright/sharding/cuda/gpu_request.h"
#include "shardwright/sharding/cuda/rank_messages.h"
#include "shardwright/sharding/store/gpu_ranks.h"

namespace shardwright {

// Its arguments must outlive it.
class GpuCarrier final : public Carrier {
 public:
  // By itself it only answers.
  explicit GpuCarrier(const CarrierSetup& setup);

  // Makes it ask too. Once the turn is over, the routes' replies are in place.
  void ask(GpuRequest& request, const GpuBatch& batch, cuda::Scratch& home);

  bool advance() override;
  uint64_t request_digest() const override { return request_->digest(); }
  Load load_for(int rank) const override;
  void carry(Round& round, std::span<const Load> heard, bool asking) override;

 private:
  // What this round takes to a rank, if anything.
  const RankMessage* current(size_t rank) const;
  void label(const RankMessage& message);
  void exchange_answers(Round& round, std::span<const Load> heard, bool asking);
  std::vector<Bytes> answer(std::span<const Load> heard, std::span<const MutableBytes> questions,
                            cuda::Scratch& scratch) const;
  void share_answers(Round& round);
  void exchange(Round& round, std::string_view step, std::span<const Bytes> send,
                std::span<const MutableBytes> receive) const;

  const CarrierSetup& setup_;
  GpuRank& rank_;
  GpuRequest* request_ = nullptr;
  cuda::Scratch* home_ = nullptr;
  std::optional<RankMessages> messages_;
  std::vector<std::vector<const RankMessage*>> by_rank_;
  int64_t piece_ = -1;
};

}  // namespace shardwright
