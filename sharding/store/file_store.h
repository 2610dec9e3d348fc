// What the stores share whose one shard stays in a checkpoint: where its rows lie there, and the
// rows that updates have replaced.

#pragma once

#include <vector>

#include "shardwright/core/plan.h"
#include "shardwright/quant/row_codec.h"
#include "shardwright/quant/table_reader.h"
#include "shardwright/sharding/spill/updated_rows.h"
#include "shardwright/sharding/store/shard_store.h"

namespace shardwright {

struct FileShard {
  StoredShape shape;
  Block block;
  int64_t embedding_dim = 0;
  std::vector<TableReader::RowPart> parts;
  std::string table;  // For messages.

  // Whether it has only some of a row's columns.
  bool is_cut() const { return block.columns < embedding_dim; }
  // Counted from the start of the part's file.
  static int64_t offset_of(const TableReader::RowPart& part, int64_t row) {
    return part.tensor.offset + row * part.stride_bytes;
  }
  int64_t file_bytes() const;
};

class FileStore : public ShardStore {
 public:
  Tensor read_rows(std::span<const int64_t> rows) const override;

 protected:
  explicit FileStore(FileShard shard);

  bool holds(int64_t row) const {
    return static_cast<uint64_t>(row) - shard_.block.row_offset <
           static_cast<uint64_t>(shard_.block.rows);
  }
  // For a row that it does not hold. Returns 1 if that is a bad id, else 0.
  int64_t turn_away(int64_t row, const std::byte*& address, float& weight) const;

  // Gathers the file's row into room of the fetch's, as a stored row of the shard's columns.
  const std::byte* gather(int64_t row, RowFetch& fetch) const;

  const FileShard shard_;
  UpdatedRows updated_;

 private:
  // It may leave the copy to the fetch.
  virtual void copy_part(size_t part, int64_t offset, std::span<std::byte> out,
                         RowFetch& fetch) const = 0;
  // Before the fetch first gathers a row.
  virtual void start(RowFetch& /*fetch*/) const {}
};

}  // namespace shardwright
