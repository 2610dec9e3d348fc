// How a sharded model runs.

#pragma once

#include <array>
#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>

#include "shardwright/core/enum_names.h"
#include "shardwright/core/executor.h"
#include "shardwright/core/model.h"
#include "shardwright/core/plan.h"
#include "shardwright/core/progress.h"
#include "shardwright/core/weight_source.h"
#include "shardwright/sharding/types/gpu_call.h"
#include "shardwright/sharding/types/group_options.h"

namespace shardwright {

// What becomes of an id that is outside its table and is not -1.
enum class BadIds {
  kError,  // The call throws, naming the feature, the sample and the id.
  kSkip,   // It is treated as -1, and counted.
};
constexpr auto enum_names(BadIds) { return std::array{"error", "skip"}; }

// How rows that spill to disk are read.
enum class DiskReader {
  kIoUring,  // Where the system forbids it or O_DIRECT, the next is used.
  kPread,    // A pool of threads.
};
constexpr auto enum_names(DiskReader) { return std::array{"io_uring", "pread"}; }

// For rows that stay in the checkpoint. docs/spill.md explains them.
struct FileOptions {
  bool mmap = false;  // Shards on a CPU that do not spill are served from the page cache.
  DiskReader disk_reader = DiskReader::kIoUring;
  // How long a lookup waits for a disk that gives no answer, before it fails.
  std::chrono::milliseconds read_timeout = std::chrono::seconds(30);
};

struct RuntimeOptions {
  BadIds bad_ids = BadIds::kError;
  int threads = 0;                     // For the default executor; 0 is one per CPU.
  std::shared_ptr<Executor> executor;  // Replaces the default executor.
  ProgressCallback load_progress;
  GroupOptions group;
  GpuOptions gpu;
  // How reload() opens a checkpoint for the model. shard_quant_model() fills it in.
  std::function<std::shared_ptr<const WeightSource>(const std::filesystem::path&, const Model&)>
      open_checkpoint;
  // How long an update or a reload waits for snapshots to be dropped, before it fails.
  std::chrono::milliseconds pin_timeout = std::chrono::seconds(30);
  // How reload() plans for tables that have outgrown their plan. shard_quant_model() fills it in.
  std::function<ShardingPlan(const Model&, const Topology&)> find_plan;
  FileOptions files;
};

}  // namespace shardwright
