// Where the rows of one shard set are kept. Rows are named by their numbers in the whole table.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "shardwright/quant/resident_columns.h"

namespace shardwright {

// Any number of threads may look rows up. A write runs while none does. Every method is called once
// for a window of rows, and never for each id.
class ShardStore {
 public:
  virtual ~ShardStore() = default;

  const StoredShape& shape() const { return shape_; }
  // If so, addresses stay valid for ever, and prefetch() and release() are not called.
  bool is_resident() const { return is_resident_; }

  // Says that a request will soon ask for these rows.
  virtual void prefetch(const TensorView& /*rows*/) const {}

  // Follows the contract of find_rows() in quant/cpu/row_addresses.h. Each address stays valid
  // until it is released, and kRowOverreadBytes after each row can be read.
  virtual int64_t find_rows(const TensorView& rows, const std::byte** addresses,
                            float* weights) const = 0;
  // Takes what one find_rows() gave.
  virtual void release(std::span<const std::byte* const> /*addresses*/) const {}

  // Does all that can fail, and returns the step that cannot. `rows` are distinct rows of one
  // shard, and `bytes` is uint8 [rows, row_stride_bytes] on the host. On a GPU the step only queues
  // work.
  using Write = std::function<void()>;
  virtual Write prepare_write(std::vector<int64_t> rows, Tensor bytes) = 0;

 protected:
  ShardStore(const StoredShape& shape, bool is_resident)
      : shape_(shape), is_resident_(is_resident) {}

 private:
  const StoredShape shape_;
  const bool is_resident_;
};

}  // namespace shardwright
