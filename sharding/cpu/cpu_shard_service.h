// Looks up, in this rank's shards, what a round asks of it.

#pragma once

#include <vector>

#include "shardwright/comm/transport.h"
#include "shardwright/core/executor.h"
#include "shardwright/sharding/cpu/lookup_pipeline.h"
#include "shardwright/sharding/cpu/micro_batch.h"
#include "shardwright/sharding/cpu/work_partitioner.h"
#include "shardwright/sharding/lookup/rank_buffers.h"

namespace shardwright {

// Reused from round to round.
class CpuShardService {
 public:
  CpuShardService(const ResidentWeights& weights, int world_size)
      : weights_(&weights), batches_(world_size) {}

  void clear() { jobs_.clear(); }

  // Queues the questions of a message, which it may write to. Throws if the message is not sound.
  void add_message(int sender, MutableBytes bytes, MutableBytes answer);

  // Queues this rank's legs of a batch that all ranks hold.
  void add_own_legs(const MicroBatch& piece, const RankBuffers& answers);

  void run(Executor& executor);

 private:
  struct Job {
    const Batch* batch = nullptr;
    ScalarType answer_type = ScalarType::kFloat32;
    BagLookup lookup;
  };

  const ResidentWeights* weights_;
  std::vector<Batch> batches_;  // Views of each sender's message.
  std::vector<Job> jobs_;
  WorkPartitioner costs_;
};

}  // namespace shardwright
