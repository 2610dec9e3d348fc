// The store of a shard that is served from a mapping of its checkpoint.

#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "shardwright/sharding/spill/background_check.h"
#include "shardwright/sharding/spill/mapped_file.h"
#include "shardwright/sharding/store/file_store.h"

namespace shardwright {

class MappedStore final : public FileStore {
 public:
  // `files` are beside the shard's parts, and must outlive the store. `keep_checking` is called
  // while `check` has rows left.
  MappedStore(FileShard shard, std::vector<const MappedFile*> files,
              std::shared_ptr<const BackgroundCheck::Rows> check,
              std::function<void()> keep_checking);

  int64_t find_rows(const TensorView& rows, const std::byte** addresses, float* weights,
                    RowFetch* fetch) const override;
  Write prepare_write(std::vector<int64_t> rows, Tensor bytes) override;
  void add_to(TableStats& stats) const override;

 private:
  void copy_part(size_t part, int64_t offset, std::span<std::byte> out,
                 RowFetch& fetch) const override;
  void start(RowFetch& fetch) const override;
  void prefetch(const TensorView& rows) const;

  const std::vector<const MappedFile*> files_;
  const std::shared_ptr<const BackgroundCheck::Rows> check_;
  const std::function<void()> keep_checking_;
  // The file's own rows, if the kernels can read those. Otherwise it has no segments.
  ResidentColumns in_place_;
};

}  // namespace shardwright
