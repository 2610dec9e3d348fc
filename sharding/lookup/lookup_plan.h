// Everything about a request that does not depend on its batch: which ids go to which shards
// (input_dist), which shards the caller reads itself, and how responses become outputs
// (output_dist). It is built without weights. The CPU and the GPU execute it, and decide nothing
// themselves.
//
// Take a feature that feeds table A, in two column shards on rank 1, and table B, row-wise on ranks
// 0 and 2. Rank 0's plan has two outputs, with two routes each. A's routes send all the feature's
// ids, and their responses are placed side by side. B's are bucketized, and their responses summed.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "shardwright/core/shard_map.h"
#include "shardwright/sharding/types/outputs.h"

namespace shardwright {

// Who holds the batch.
struct Caller {
  std::optional<int> rank;  // Unset for a CPU that holds every rank's shards.
  bool same_batch = false;  // Every rank holds it, and needs every response.
  std::optional<ScalarType> wire_dtype;
  // It reads no shard itself, and sends its own rank requests too. Its rank may be the world size.
  bool is_remote = false;
};

// One shard set's part of an output.
struct ShardRoute {
  ShardKey key;
  const TableShards* table = nullptr;
  size_t feature = 0;  // In LookupPlan::features.
  ShardRouting routing;
  // Replicas split the bags evenly.
  int share = 0;
  int shares = 1;
  // If so, the shard reads the caller's batch where it lies. Otherwise it is sent a request, and
  // this is the route's place in LookupPlan::sent.
  bool is_in_place = false;
  size_t sent_index = 0;

  const ShardSet& set() const { return table->sets[key.set]; }
  int64_t first_bag_of(int64_t bags) const { return even_cut(bags, shares, share); }
  int64_t end_bag_of(int64_t bags) const { return even_cut(bags, shares, share + 1); }
};

struct Destination {
  size_t matrix = 0;
  int64_t column = 0;
};

struct OutputLookup {
  size_t output = 0;   // In OutputLayout::outputs.
  size_t feature = 0;  // In LookupPlan::features.
  const TableShards* table = nullptr;
  size_t table_feature = 0;
  int64_t longest_bag = kUnlimited;  // Position weights set a limit.
  // Unless they combine by kPlace, there is one for each of the table's sets, in that order.
  std::vector<ShardRoute> routes;
  std::vector<Destination> destinations;  // Several, if it is in several output groups.

  const TableConfig& config() const { return *table->table.config; }
  // What all its routes have in common, which is all but the columns.
  const ShardRouting& routing() const { return routes.front().routing; }
};

// Never changes once built.
struct LookupPlan {
  LookupPlan(std::shared_ptr<const ShardMap> shard_map,
             std::shared_ptr<const OutputLayout> output_layout, const Caller& from);
  LookupPlan(const LookupPlan&) = delete;
  LookupPlan& operator=(const LookupPlan&) = delete;

  std::shared_ptr<const ShardMap> map;
  std::shared_ptr<const OutputLayout> layout;
  Caller caller;
  std::vector<std::string_view> features;            // The keys that a batch must have.
  std::vector<std::vector<size_t>> matrix_features;  // The feature of each slot of each matrix.
  std::vector<OutputLookup> outputs;    // In the layout's order, whatever the sharding.
  std::vector<const ShardRoute*> sent;  // By ascending rank.
  bool has_sequence = false;
  uint64_t digest = 0;  // Of `sent`. Under same_batch, ranks with equal layouts have the same.
};

}  // namespace shardwright
