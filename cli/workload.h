// What `quantize`, `run`, `verify` and `bench` start from: a model, its weights, and perhaps a
// plan.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "shardwright/cli/shared_flags.h"
#include "shardwright/formats/json_writer.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/shard.h"

namespace shardwright::cli {

struct WorkloadFlags {
  std::optional<std::string> weights_path;
  std::optional<std::string> plan_path;
  std::optional<int64_t> max_rows;
  bool ids_are_rows = false;
  bool allows_random_weights = false;
  bool quiet = false;  // Another rank does the talking.

  void declare_weights(FlagSet& flags);
  void declare_plan(FlagSet& flags);
  // Also lets the weights be left out.
  void declare_max_rows(FlagSet& flags);
};

struct Workload {
  Model model;
  ShardOptions options;
  std::shared_ptr<const WeightSource> weights;
  const SafetensorsFile* file = nullptr;  // `weights`, unless they are random.

  // Says on standard error if it makes the weights up.
  static Workload open(const SharedFlags& shared, const WorkloadFlags& flags);
  // For a rank that is sent its shards. `config` has had the flags applied.
  static Workload without_weights(Config config, const SharedFlags& shared,
                                  const WorkloadFlags& flags);

  ShardResult shard() const;
};

// "26 tables (512.00 MiB) on 4 ranks: 25 table_wise, 1 row_wise".
std::string describe_sharding(const ShardResult& sharded);
void write_sharding(const ShardResult& sharded, JsonWriter& json);

// The hits, the misses, and the spilled and mapped bytes, of all tables.
TableStats total_of(const ServingStats& stats);

}  // namespace shardwright::cli
