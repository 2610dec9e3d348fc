// The store of a shard that spills to disk: a row cache, in front of the checkpoint.

#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "shardwright/sharding/spill/disk_range.h"
#include "shardwright/sharding/spill/row_cache.h"
#include "shardwright/sharding/store/file_store.h"

namespace shardwright {

// What the disk stores of one version share.
struct DiskShards {
  explicit DiskShards(const FileOptions& options) : io(options) {}

  DiskIo io;
  // For updated rows that their own shard's cache has no room for.
  int64_t spare_bytes = int64_t{32} << 20;
};

class DiskStore final : public FileStore {
 public:
  // `memory` has the layout. It and `shared` must outlive the store. record() will be given the
  // table's rows in chunks of `chunk_rows`.
  DiskStore(FileShard shard, std::byte* memory, const CacheLayout& layout, DiskShards& shared,
            int64_t chunk_rows);

  // Loading calls it once for the shard's part of each chunk, with what TableReader::read_rows()
  // gave.
  void record(int64_t first_row, const TensorView& rows) const;

  void give_up_cache(int64_t bytes) override { cache_.give_up(bytes); }

  bool may_wait() const override { return true; }
  int64_t find_rows(const TensorView& rows, const std::byte** addresses, float* weights,
                    RowFetch* fetch) const override;
  // Updated rows take their memory from the cache. Refuses them past a limit (docs/spill.md).
  Write prepare_write(std::vector<int64_t> rows, Tensor bytes) override;
  void add_to(TableStats& stats) const override;

 private:
  class Loan;

  void copy_part(size_t part, int64_t offset, std::span<std::byte> out,
                 RowFetch& fetch) const override;

  std::vector<DiskRange> ranges_;  // Beside the shard's parts.
  DiskShards& shared_;
  mutable RowCache cache_;
  const int64_t spare_cache_bytes_;  // What updated rows may take from it.
  mutable std::atomic<int64_t> hits_ = 0;
  mutable std::atomic<int64_t> misses_ = 0;
};

}  // namespace shardwright
