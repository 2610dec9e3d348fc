#include "shardwright/sharding/remote/warm_up.h"

#include <algorithm>

namespace shardwright {
namespace {

// The other ranks answer zeros.
class OneRankClient final : public ShardClient {
 public:
  OneRankClient(int rank, RankShards& shards) : rank_(rank), shards_(shards) {}

  int64_t room_bytes(int /*rank*/) const override { return int64_t{16} << 20; }
  int64_t label_bytes() const override { return 0; }

 private:
  void start(const MicroBatch& batch) override {
    for (const RankMessage& message : batch.messages) {
      std::ranges::fill(message.response, std::byte{0});
      if (message.rank != rank_) continue;
      shards_.serve(shards_.states().back().digest, {.is_from_this_process = true,
                                                     .lookups = message.lookups,
                                                     .arrays = message.request,
                                                     .response = message.response});
    }
  }
  void finish() override {}

  const int rank_;
  RankShards& shards_;
};

}  // namespace

void warm_up_rank(const RemoteTables& tables, const Batch& batch, int rank, RankShards& shards) {
  OneRankClient client(rank, shards);
  tables.forward(batch, client);
}

}  // namespace shardwright
