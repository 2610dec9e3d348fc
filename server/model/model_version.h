// What one process has loaded of one version.
//
//                 model   all tables   one rank's shards     routes to all shards
//   alone           x         x
//   shard server                              x
//   front end       x                 rank 0's, if planned            x

#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "shardwright/server/model/served_model.h"
#include "shardwright/server/model/version_files.h"
#include "shardwright/server/runtime/metrics.h"
#include "shardwright/sharding/remote/rank_shards.h"
#include "shardwright/sharding/remote/remote_tables.h"

namespace shardwright::server {

// A version's tables, under the command's flags. The options have an executor.
struct OpenedTables {
  Model model;
  ShardOptions options;
  std::shared_ptr<const WeightSource> weights;
};
using OpenTables = std::function<OpenedTables(const VersionFiles&)>;

// Any thread may call, but only one may apply updates.
class ModelVersion {
 public:
  // `beside` stays in memory meanwhile. It may be null.
  ModelVersion(const VersionFiles& files, const ServerOptions& options, const OpenTables& open,
               const ModelVersion* beside);

  int64_t number() const { return number_; }
  // Processes that have the same can work together.
  uint64_t digest() const { return digest_; }
  // Those that hold shards, in a fleet.
  const std::vector<int>& ranks() const { return ranks_; }
  bool has_room_for_another() const { return has_room_for_another_; }

  // Null where the table above has none.
  const ServedModel* model() const { return model_.get(); }
  RankShards* shards() const { return shards_.get(); }
  bool holds_rows() const { return tables_ || shards_; }

  // Whether its lookups in this process may wait for a disk.
  bool reads_files() const { return reads_files_; }

  // If it throws, nothing has changed.
  void apply_update(const std::filesystem::path& path);
  int64_t updates() const { return updates_; }

  // Calls `body` with lookups that all see one state. A front end passes the way to its shards.
  void with_tables(ShardClient* client, const std::function<void(const LookUp&)>& body) const;
  // What a lookup would return. Throws for an unsound batch.
  int64_t output_bytes(size_t lookup, const Batch& batch) const;

  // Call it before the version serves. Alone, the constructor has done so.
  void warm_up(ShardClient* client, bool is_as_packaged);

  void report(Scrape& scrape) const;

 private:
  // Returns the rank whose shards this process holds, if any.
  std::optional<int> check_ranks(const Topology& topology) const;
  Footprint total() const;
  void check_room(const Topology& topology, const ModelVersion* beside);
  // A file that cannot be used is logged, and passed over.
  void warm_caches(const VersionFiles& files,
                   const std::function<void(const Batch&)>& look_up) const;

  const ServerOptions& options_;
  const int64_t number_;
  uint64_t digest_ = 0;
  std::vector<int> ranks_;
  std::vector<Footprint> footprints_;  // By rank. Empty for one that another process holds.
  bool has_room_for_another_ = true;
  bool reads_files_ = false;
  std::map<std::string, std::string> fixed_ties_;

  std::unique_ptr<ServedModel> model_;
  std::optional<ShardedModel> tables_;
  std::vector<ShardedModel> selections_;  // One for each lookup, like the next.
  std::deque<RemoteTables> remote_;
  std::unique_ptr<RankShards> shards_;
  std::atomic<int64_t> updates_ = 0;
};

}  // namespace shardwright::server
