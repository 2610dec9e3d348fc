// The files from which one version serves the shards that are on disk or mapped.

#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "shardwright/sharding/spill/background_check.h"
#include "shardwright/sharding/spill/disk_io.h"
#include "shardwright/sharding/spill/mapped_file.h"
#include "shardwright/sharding/store/disk_store.h"
#include "shardwright/sharding/store/resident_weights.h"

namespace shardwright {

// It must outlive the stores that it makes.
class CheckpointFiles {
 public:
  CheckpointFiles(const FileOptions& options, std::shared_ptr<const Model> model);

  // Both throw unless the table is quantized, and lies in a file.
  std::shared_ptr<DiskStore> open_on_disk(const TableReader& reader, const ResidentShard& part);
  // `table` is the reader's, in the model that was given above.
  std::shared_ptr<ShardStore> open_mapped(const TableReader& reader, TableRef table,
                                          const ResidentShard& part);

  // After the last open_mapped().
  void start_check();

  // Null if no shard is on disk.
  const DiskIo* disk() const { return disk_ ? &disk_->io : nullptr; }

 private:
  const FileOptions options_;
  const std::shared_ptr<const Model> model_;
  std::optional<DiskShards> disk_;
  std::map<const OpenFile*, MappedFile> mappings_;
  std::vector<std::shared_ptr<BackgroundCheck::Rows>> unchecked_;
  std::optional<BackgroundCheck> check_;
};

}  // namespace shardwright
