// The steps of a round that follow its header: requests go out, each rank serves those that it
// got, and responses come back. A step in which a rank would move nothing is left out there.
//
// Under same_batch no requests travel. Each rank serves its own, and sends the response to all.
//
// Between GPUs only the header and the ShardLookups pass through a host. The back end has streams
// of its own, so it is given a block only once the stream that fills the block has finished.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "shardwright/comm/round.h"
#include "shardwright/comm/shared_buffers.h"
#include "shardwright/quant/cuda/scratch.h"
#include "shardwright/sharding/lookup/shard_client.h"
#include "shardwright/sharding/lookup/shard_service.h"
#include "shardwright/sharding/store/rank_buffers.h"

namespace shardwright {

// The sizes of one rank's message to another, as the header states them.
struct MessageSizes {
  int64_t request_bytes = 0;
  int64_t response_bytes = 0;
  int32_t lookups = 0;
  uint32_t skew : 4 = 0;
  // Above 0, the response goes to this line, counted from 1, of the buffers that the sender shares.
  uint32_t shared_line : 28 = 0;
};

// For one thread at a time. It keeps its host buffers from round to round. A failure breaks the
// group, since other ranks are waiting for this one's data. Only a failed read of a checkpoint is
// told to them, and so fails just the round.
class RoundExchange {
 public:
  struct Setup {
    const ShardService* service = nullptr;
    cuda::Stream* stream = nullptr;  // The service's, or null on the CPU.
    int rank = 0;
    bool same_batch = false;
    bool reads_files = false;  // On any rank. Each round then has one more exchange of headers.
    const Transport* on_host = nullptr;  // The back end, unless the service is on a GPU.
  };

  explicit RoundExchange(const Setup& setup) : setup_(setup) {}

  SharedBuffers* buffers_shared_with(int rank) const {
    return setup_.on_host == nullptr ? nullptr : setup_.on_host->buffers_shared_with(rank);
  }
  MessageSizes sizes_of(const RankMessage& message) const;

  // `heard` is by sender. `own` are this rank's messages, which must last until finish() returns.
  // `common` has the version and the deadline of every request.
  void start(Round& round, std::span<const MessageSizes> heard, std::span<const RankMessage> own,
             const ShardRequest& common);
  void finish(Round& round);

 private:
  void prepare_requests(std::span<const MessageSizes> heard, std::span<const RankMessage> own);
  MutableBytes borrow_response(int sender, const MessageSizes& sizes) const;
  void add_received(std::span<const MessageSizes> heard, ShardRequest request);
  void exchange(Round& round, std::string_view step);
  void synchronize() const;
  // Throws a ReadError on every rank, if any had one.
  void share_failed_reads(Round& round);

  const Setup setup_;
  RankBuffers on_host_;
  std::optional<cuda::Scratch> on_gpu_;
  std::vector<MutableBytes> requests_;  // That this rank serves, by sender.
  std::vector<MutableBytes> responses_;
  std::vector<ShardLookup> lookups_;
  std::vector<ShardRequest> served_;
  std::vector<Bytes> send_;
  std::vector<MutableBytes> receive_;
  std::exception_ptr failed_read_;
};

}  // namespace shardwright
