// Where the rows of one shard set are kept. Rows are named by their numbers in the whole table.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "shardwright/quant/resident_columns.h"

namespace shardwright {

class RowFetch;
struct TableStats;

// Any number of threads may look rows up. A write runs while none does. Every method is called once
// for a window of rows, and never for each id.
class ShardStore {
 public:
  virtual ~ShardStore() = default;

  const StoredShape& shape() const { return shape_; }
  // If so, its rows are at their addresses for ever.
  bool is_resident() const { return is_resident_; }
  // Whether find_rows() may leave reads from disk to its fetch.
  virtual bool may_wait() const { return false; }

  // Follows the contract of find_rows() in quant/cpu/row_addresses.h. kRowOverreadBytes after each
  // row can be read. A store that is not resident needs a `fetch`, which says from when and until
  // when the addresses are valid.
  virtual int64_t find_rows(const TensorView& rows, const std::byte** addresses, float* weights,
                            RowFetch* fetch) const = 0;

  // All of its rows, if they lie side by side in memory. For prefetching only.
  virtual std::span<const std::byte> contiguous_rows() const { return {}; }

  // A copy of rows of one shard, as uint8 [rows, row_stride_bytes] on the host. It is no lookup, so
  // it changes no cache and no count.
  virtual Tensor read_rows(std::span<const int64_t> rows) const = 0;

  // Does all that can fail, and returns the step that cannot. `rows` are distinct rows of one
  // shard, and `bytes` is uint8 [rows, row_stride_bytes] on the host. On a GPU the step may only
  // queue work.
  using Write = std::function<void()>;
  virtual Write prepare_write(std::vector<int64_t> rows, Tensor bytes) = 0;

  // If it has a row cache: frees that much more of it, or with a negative amount takes some back.
  // Lookups may run meanwhile.
  virtual void give_up_cache(int64_t /*bytes*/) {}

  // Adds its figures for rows that spill or are mapped.
  virtual void add_to(TableStats& /*stats*/) const {}

 protected:
  ShardStore(const StoredShape& shape, bool is_resident)
      : shape_(shape), is_resident_(is_resident) {}

 private:
  const StoredShape shape_;
  const bool is_resident_;
};

}  // namespace shardwright
