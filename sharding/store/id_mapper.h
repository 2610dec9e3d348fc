// Turns a table's ids into its row numbers. A mapper lies with the table's shards.

#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "shardwright/core/id_index.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright {

namespace cuda {
class Stream;
}

// Any number of threads may call.
class IdMapper {
 public:
  virtual ~IdMapper() = default;

  // Takes a window of int32 or int64 ids on the host, and a buffer as long. Returns a view of one
  // of the two. An id without a row gives kPrunedId, and a bad id another number outside the table.
  virtual TensorView map(const TensorView& ids, std::span<int64_t> buffer,
                         bool counts_misses) const = 0;

  // If so, map() returns its ids, and a small request can save the call.
  bool is_identity() const { return is_identity_; }

 protected:
  explicit IdMapper(bool is_identity = false) : is_identity_(is_identity) {}

 private:
  const bool is_identity_;
};

std::unique_ptr<IdMapper> make_identity_mapper();

// `remapping` has a row, or kPrunedId, for each id. If it lies on a GPU, it is read on `stream`.
// That is for updates; a lookup's kernels read the remapping themselves.
std::unique_ptr<IdMapper> make_pruning_mapper(const TensorView& remapping, cuda::Stream* stream);

// `index` is on the host. Misses are counted in its header.
std::unique_ptr<IdMapper> make_raw_id_mapper(const IdIndex& index);

}  // namespace shardwright
