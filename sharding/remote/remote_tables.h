// Lookups in tables whose shards all lie elsewhere. It holds no weights.

#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "shardwright/sharding/cpu/output_pool.h"
#include "shardwright/sharding/lookup/default_weights.h"
#include "shardwright/sharding/lookup/request_counters.h"
#include "shardwright/sharding/lookup/shard_client.h"
#include "shardwright/sharding/remote/placed_checkpoint.h"

namespace shardwright {

// Any number of threads may call, each with a client of its own.
class RemoteTables {
 public:
  // Replicated tables are looked up on `nearest_rank`, if it has them. `options` has an executor.
  RemoteTables(const PlacedCheckpoint& checkpoint, const OutputSpec& spec,
               std::optional<int> nearest_rank, RuntimeOptions options);
  ~RemoteTables();

  // As ShardedModel's.
  Outputs forward(const Batch& batch, ShardClient& client) const;
  std::vector<int64_t> output_rows(const Batch& batch) const;
  const OutputLayout& layout() const { return *plan_.layout; }

 private:
  struct Workspace;

  template <typename Body>
  auto with_workspace(const Batch& batch, const Body& body) const;

  const RuntimeOptions options_;
  const LookupPlan plan_;
  const DefaultWeights default_weights_;
  const std::shared_ptr<OutputPool> output_pool_;
  mutable StatsRegistry registry_;

  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<Workspace>> idle_;
};

}  // namespace shardwright
